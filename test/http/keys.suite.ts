import { All, Controller, Delete, Get, Options, Patch, Put, UseGuards } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency-keys';
import { logs } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

export function keyTests(base) {
  describe('keys', () => {
    let hits = 0;
    let allowed = true;

    @Idempotent()
    @UseGuards({ canActivate: () => allowed })
    @Controller('things')
    class Things {
      @Get() get() {
        return ++hits;
      }
      @Options() options() {
        return ++hits;
      }
      @Put() put() {
        return ++hits;
      }
      @Patch() patch() {
        return ++hits;
      }
      @Delete() delete() {
        return ++hits;
      }
      @All('any') any() {
        return ++hits;
      }
    }

    const t = useApp({ ...base, controllers: [Things] });
    afterEach(() => ((allowed = true), closeApps()));

    test('five tries run once, and the retries get the same status and bytes', async () => {
      const request = { key: newKey(), body: { amount: 5 } };
      const answers = [];
      for (let i = 0; i < 5; i++) answers.push(await t.post('/run', request));
      expect(answers.map((a) => a.replayed)).toEqual([false, true, true, true, true]);
      expect(
        new Set(answers.map((a) => `${a.status} ${a.headers['content-type']} ${a.text}`)).size,
      ).toBe(1);
      expect(answers[0].json).toMatchObject({ amount: 5 });
      expect(await t.charges()).toBe(1);
    });

    test('clients do not share keys', async () => {
      const key = newKey();
      await t.post('/run', { key, client: 'alice' });
      expect((await t.post('/run', { key, client: 'bob' })).replayed).toBe(false);
      expect(t.script.runs).toBe(2);
    });

    test('quoted and bare are one key, whatever the case of the name', async () => {
      const key = newKey();
      await t.post('/run', { key });
      const retry = await t.post('/run', { key: null, headers: { 'IDEMPOTENCY-KEY': `"${key}"` } });
      expect(retry.replayed).toBe(true);
    });

    test('parameters after a quoted key are ignored', async () => {
      const key = newKey();
      expect((await t.post('/run', { key: `"${key}";v=1` })).status).toBe(201);
      expect((await t.post('/run', { key })).replayed).toBe(true);
    });

    test('SQL, Lua and format characters in a key, a client or an answer stay text', async () => {
      const text = `'); DROP TABLE charges;-- $1 \\ %s {x} ${newKey()}`;
      t.script.handler = () => `${text}\0\r\n`;
      await t.post('/run', { key: text, client: text });
      const retry = await t.post('/run', { key: text, client: text });
      expect(retry).toMatchObject({ replayed: true, text: `${text}\0\r\n` });
      expect(await t.charges()).toBe(0);
    });

    test.each([
      ['no key', null, 'idempotency_key_missing'],
      ['an empty key', '', 'idempotency_key_invalid'],
      ['an empty quoted key', '""', 'idempotency_key_invalid'],
      ['two headers', ['a', 'b'], 'idempotency_key_invalid'],
      ['two headers that a proxy joined', 'a, b', 'idempotency_key_invalid'],
      ['256 characters', 'k'.repeat(256), 'idempotency_key_invalid'],
      ['a tab', 'a\tb', 'idempotency_key_invalid'],
      ['a letter beyond ASCII', 'clé', 'idempotency_key_invalid'],
    ])('%s is refused with 400', async (_, key, code) => {
      const answer = await t.post('/run', { key });
      expect([answer.status, answer.json.code, t.script.runs]).toEqual([400, code, 0]);
    });

    test('255 characters are accepted', async () => {
      expect((await t.post('/run', { key: newKey().padEnd(255, 'k') })).status).toBe(201);
    });

    test('a refusal is problem details with the usual Nest members', async () => {
      const answer = await t.post('/run', { key: null });
      const detail = 'The Idempotency-Key header is required.';
      expect(answer.headers['content-type']).toMatch(/^application\/problem\+json/);
      expect(answer.json).toEqual({
        ...{ type: 'about:blank', title: 'Bad Request', status: 400, detail },
        ...{
          code: 'idempotency_key_missing',
          statusCode: 400,
          error: 'Bad Request',
          message: detail,
        },
      });
    });

    test("the app's filters see refusals", async () => {
      const filter = {
        catch: (error, host) =>
          host.switchToHttp().getResponse().status(error.getStatus()).send({ mine: error.code }),
      };
      const own = await oneApp({ ...base, setUp: (app) => app.useGlobalFilters(filter) });
      const answer = await own.post('/run', { key: null });
      expect(answer.json).toEqual({ mine: 'idempotency_key_missing' });
      expect(answer.headers['content-type']).toMatch(/^application\/json/);
    });

    test('without a client identity: 500, and the log shows how to set clientId', async () => {
      const answer = await t.post('/run', { client: null, headers: { authorization: 'Bearer x' } });
      expect([answer.status, answer.json.code]).toEqual([500, 'idempotency_client_missing']);
      expect(t.script.runs).toBe(0);
      expect(logs.join()).toContain('forRoot({ clientId:');
    });

    test('guards run on a replay', async () => {
      const request = { method: 'PUT', key: newKey() };
      await t.post('/things', request);
      allowed = false;
      expect((await t.post('/things', request)).status).toBe(403);
    });

    test.each(['GET', 'HEAD', 'OPTIONS'])(
      '%s under a decorated controller is untouched',
      async (method) => {
        const [before, key] = [hits, newKey()];
        for (const path of ['/things', '/things/any']) {
          for (const sent of [key, key, null]) {
            expect(await t.post(path, { method, key: sent })).toMatchObject({
              status: 200,
              replayed: false,
            });
          }
        }
        expect(hits).toBe(before + 6);
      },
    );

    test.each(['PUT', 'PATCH', 'DELETE'])(
      '%s under a decorated controller is protected',
      async (method) => {
        for (const path of ['/things', '/things/any']) {
          const request = { method, key: newKey() };
          const first = await t.post(path, request);
          expect(await t.post(path, request)).toMatchObject({ text: first.text, replayed: true });
        }
      },
    );

    test('another method is another request', async () => {
      const key = newKey();
      await t.post('/things', { method: 'PUT', key });
      expect((await t.post('/things', { method: 'PATCH', key })).status).toBe(422);
    });

    test('an expired key is a new key, also for another request', async () => {
      const [own, key] = [await oneApp({ ...base, route: { ttlMs: 300 } }), newKey()];
      await own.post('/run', { key, body: { amount: 1 } });
      await sleep(350);
      expect(await own.post('/run', { key, body: { amount: 2 } })).toMatchObject({
        status: 201,
        replayed: false,
      });
      expect(own.script.runs).toBe(2);
    });

    test('duplicates wait for the first answer', async () => {
      const [held, key] = [gate(), newKey()];
      t.script.handler = () => held.pass().then(() => ({ done: true }));
      const answers = Array.from({ length: 20 }, () => t.post('/run', { key }));
      await held.reached;
      await sleep(200);
      held.open();
      const settled = await Promise.all(answers);
      expect(settled.map((a) => a.text)).toEqual(Array(20).fill('{"done":true}'));
      expect(settled.filter((a) => !a.replayed)).toHaveLength(1);
      expect(t.script.runs).toBe(1);
    });

    test.each([0, 100])(
      'after waitMs (%i) a duplicate gets 409, here or on another instance',
      async (waitMs) => {
        const one = await oneApp({ ...base, route: { waitMs } });
        const two = await oneApp({ ...base, route: { waitMs }, database: one.database });
        const [held, key] = [gate(), newKey()];
        one.script.handler = () => held.pass();
        const first = one.post('/run', { key });
        await held.reached;
        for (const instance of [one, two]) {
          const { status, json, headers } = await instance.post('/run', { key });
          expect([status, json.code, headers['retry-after']]).toEqual([
            409,
            'idempotency_key_in_flight',
            '1',
          ]);
        }
        held.open();
        await first;
        const replays = await Promise.all(
          Array.from({ length: 40 }, (_, i) => [one, two][i % 2].post('/run', { key })),
        );
        expect(replays.every((a) => a.status === 201 && a.replayed)).toBe(true);
      },
    );

    test('a waiting duplicate runs when the first is not stored', async () => {
      const [held, key] = [gate(), newKey()];
      t.script.handler = async ({ response, run }) => {
        if (run === 1) await held.pass().then(() => void response.status(429));
      };
      const first = t.post('/passthrough', { key });
      await held.reached;
      const second = t.post('/passthrough', { key });
      await sleep(50);
      held.open();
      expect([(await first).status, (await second).status]).toEqual([429, 201]);
    });

    test('the client hangs up: the handler finishes, and the retry is a replay', async () => {
      const [held, key, hangUp] = [gate(), newKey(), new AbortController()];
      t.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
      const first = t.post('/run', { key, signal: hangUp.signal }).catch(() => 'gone');
      await held.reached;
      hangUp.abort();
      expect(await first).toBe('gone');
      await sleep(50);
      held.open();
      await until(() => t.outcomes.length);
      expect(await t.post('/run', { key })).toMatchObject({ status: 201, replayed: true });
      expect(await t.charges()).toBe(1);
    });
  });
}
