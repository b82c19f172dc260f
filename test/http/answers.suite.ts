import { gunzipSync } from 'node:zlib';
import {
  BadRequestException,
  ClassSerializerInterceptor,
  Controller,
  Header,
  HttpCode,
  Post,
  Redirect,
  StreamableFile,
  UseFilters,
  UseInterceptors,
} from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { Exclude } from 'class-transformer';
import { Idempotent } from 'nestjs-idempotency-keys';
import { finalize, map, of } from 'rxjs';
import { logs } from '../support/app.js';
import { multipart, newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { compress } from './compress.js';

const BYTES = Buffer.from(Array.from({ length: 256 }, (_, i) => i));
const PER_CONNECTION = [
  'date',
  'idempotent-replayed',
  'x-request-id',
  'x-ratelimit',
  'set-cookie',
  'content-length',
  'transfer-encoding',
];
const stable = ({ headers }) =>
  Object.fromEntries(Object.entries(headers).filter(([name]) => !PER_CONNECTION.includes(name)));

export function answerTests(base) {
  describe('answers', () => {
    let requests = 0;

    class Card {
      last4 = '4242';
      @Exclude() number = '4242424242424242';
    }

    @Idempotent()
    @Controller()
    class Shapes {
      @Post('card') @UseInterceptors(ClassSerializerInterceptor) card() {
        return new Card();
      }
      @Post('none') @HttpCode(204) none() {}
      @Post('moved') @Redirect('/default', 303) moved() {
        return { url: `/to/${newKey()}` };
      }
      @Post('csv') @Header('Content-Type', 'text/csv') @Header('X-Declared', 'yes') csv() {
        return 'a,b';
      }

      @Post('filtered')
      @UseFilters({
        catch: (_, host) => host.switchToHttp().getResponse().status(418).send({ id: newKey() }),
      })
      filtered() {
        throw new Error('no coffee');
      }
    }

    const t = useApp({
      ...base,
      controllers: [Shapes],
      async setUp(app) {
        await compress(app);
        app.enableCors({ origin: true });
        app.use((_, response, next) => (response.setHeader('x-request-id', ++requests), next()));
        app.useGlobalGuards({
          canActivate: (context) =>
            !!context.switchToHttp().getResponse().header('x-ratelimit', requests),
        });
      },
    });
    afterEach(closeApps);

    /** Sends a request twice, checks that the replay is exact, and returns the first answer. */
    async function twice(path, request = {}) {
      const key = newKey();
      const [first, second] = [
        await t.post(path, { key, ...request }),
        await t.post(path, { key, ...request }),
      ];
      expect([first.replayed, second.replayed]).toEqual([false, true]);
      expect([second.status, second.bytes, stable(second)]).toEqual([
        first.status,
        first.bytes,
        stable(first),
      ]);
      expect(t.script.runs).toBeLessThanOrEqual(1);
      return first;
    }

    test.each([[0], [false], [''], [null], [undefined], [[]], [BYTES], [{ text: 'é\0😀' }]])(
      'the value %j is sent as without the library, and replays exactly',
      async (value) => {
        t.script.handler = () => value;
        const first = await twice('/run');
        const plain = await t.post('/plain');
        expect([first.status, first.bytes, stable(first)]).toEqual([
          plain.status,
          plain.bytes,
          stable(plain),
        ]);
        expect(logs).toEqual([]);
      },
    );

    test('what the handler changes after it has returned is not in its answer', async () => {
      t.script.handler = () => {
        const order = { status: 'pending' };
        setImmediate(() => (order.status = 'shipping'));
        return order;
      };
      expect((await twice('/run')).json).toEqual({ status: 'pending' });
    });

    // Only Express leads from a request to its response.
    if (base.platform === 'express') {
      test('nor is what other code writes to the response just after that', async () => {
        t.script.handler = ({ request }) => {
          setImmediate(() => request.res.status(503).set('x-late', 'yes').send('late'));
          return 'paid';
        };
        const { status, text, headers } = await twice('/run');
        expect([status, text, headers['x-late']]).toEqual([201, 'paid', undefined]);
      });
    }

    test('a route that has wrapped a method of the response is called as the answer leaves', async () => {
      t.script.handler = ({ response }) => {
        const raw = response.raw ?? response;
        const { writeHead } = raw;
        raw.writeHead = (...args) => writeHead.apply(raw.setHeader('x-timing', '5'), args);
      };
      expect((await t.post('/passthrough')).headers['x-timing']).toBe('5');
    });

    test('@Exclude() fields stay out of the replay', async () => {
      expect((await twice('/card')).json).toEqual({ last4: '4242' });
    });

    test('204, a redirect, declared headers and a filter', async () => {
      expect(await twice('/none')).toMatchObject({ status: 204, text: '' });
      expect(await twice('/moved')).toMatchObject({
        status: 303,
        headers: { location: expect.stringMatching(/^\/to\//) },
      });
      expect((await twice('/csv')).headers).toMatchObject({
        'x-declared': 'yes',
        'content-type': expect.stringMatching(/^text\/csv/),
      });
      expect((await twice('/filtered')).status).toBe(418);
      expect(logs).toEqual([]);
    });

    test.each([
      [400, new BadRequestException('no')],
      [500, new Error('boom')],
    ])('a thrown %i is stored', async (status, error) => {
      t.script.handler = () => Promise.reject(error);
      expect((await twice('/run')).status).toBe(status);
    });

    test('a file keeps its bytes, type and name', async () => {
      t.script.handler = () =>
        new StreamableFile(BYTES, { type: 'image/png', disposition: 'attachment' });
      expect(await twice('/run')).toMatchObject({
        bytes: BYTES,
        headers: { 'content-type': 'image/png', 'content-disposition': 'attachment' },
      });
    });

    test('compression is applied to each request, not stored', async () => {
      const [key, text, gzip] = [newKey(), 'x'.repeat(5000), { 'accept-encoding': 'gzip' }];
      t.script.handler = () => ({ text });
      const answers = [];
      for (const headers of [gzip, {}, gzip]) answers.push(await t.post('/run', { key, headers }));
      expect(answers.map((a) => a.headers['content-encoding'])).toEqual([
        'gzip',
        undefined,
        'gzip',
      ]);
      expect(answers[1].json).toEqual({ text });
      expect([gunzipSync(answers[0].bytes), gunzipSync(answers[2].bytes)]).toEqual([
        answers[1].bytes,
        answers[1].bytes,
      ]);
    });

    test("the route's headers are replayed; cookies, hop-by-hop and per-request ones are not", async () => {
      t.script.handler = ({ response }) => {
        response.header('Location', '/charges/1').header('Link', ['<a>', '<b>']);
        response.header('Set-Cookie', 'session=secret').header('Proxy-Authenticate', 'Basic');
      };
      const key = newKey();
      const first = await t.post('/passthrough', { key, headers: { origin: 'https://a.test' } });
      const { headers } = await t.post('/passthrough', {
        key,
        headers: { origin: 'https://b.test' },
      });
      expect(first.headers['set-cookie']).toEqual(['session=secret']);
      expect(headers).toMatchObject({
        ...{
          location: '/charges/1',
          link: '<a>, <b>',
          'access-control-allow-origin': 'https://b.test',
        },
        ...{ 'x-request-id': String(requests), 'x-ratelimit': String(requests) },
      });
      expect([headers['set-cookie'], headers['proxy-authenticate']]).toEqual([
        undefined,
        undefined,
      ]);
      const { record } = await t.idempotency.find({ clientId: 'alice', key });
      expect(Object.keys(record.answer.headers).sort()).toEqual(['link', 'location']);
    });

    test('on a replay no interceptor transforms the answer again or is left hanging', async () => {
      const calls = { entered: 0, left: 0 };
      const envelope = {
        intercept: (_, next) => (
          calls.entered++,
          next.handle().pipe(
            map((data) => ({ data })),
            finalize(() => calls.left++),
          )
        ),
      };
      const own = await oneApp({
        ...base,
        providers: [{ provide: APP_INTERCEPTOR, useValue: envelope }],
        decorators: [UseInterceptors(envelope)],
        setUp: (app) => app.useGlobalInterceptors(envelope),
      });
      own.script.handler = () => of(1, 2);
      const key = newKey();
      const texts = [
        (await own.post('/run', { key })).text,
        (await own.post('/run', { key })).text,
      ];
      expect(texts).toEqual(Array(2).fill('{"data":{"data":{"data":2}}}'));
      expect(calls).toEqual({ entered: 3, left: 3 });

      // An unread body defers the claim until the others have been entered.
      await own.post('/run', await multipart({}, { x: 'x' }));
      expect(calls.left).toBe(calls.entered);
    });
  });
}
