import { AsyncResource } from 'node:async_hooks';
import { Readable } from 'node:stream';
import {
  BadRequestException,
  GatewayTimeoutException,
  HttpException,
  StreamableFile,
  UseInterceptors,
  UsePipes,
} from '@nestjs/common';
import { catchError, from, lastValueFrom, map, mergeMap, of, raceWith, throwError } from 'rxjs';
import { PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { trigger } from '../support/trigger.js';
import { gate, sleep, until } from '../support/waiting.js';

const intercepting = (...operators) =>
  UseInterceptors({ intercept: (_, next) => next.handle().pipe(...operators) });
const raise = (code) =>
  `DO $$ BEGIN RAISE EXCEPTION 'on purpose' USING ERRCODE = '${code}'; END $$`;
const kept = async (t) => ({ charges: await t.charges(), records: await t.records() });
const BOTH = { charges: 1, records: 1 };
const NEITHER = { charges: 0, records: 0 };
const ONLY_THE_ANSWER = { charges: 0, records: 1 };

describe.each(PLATFORMS)('outcomes on %s', (platform) => {
  const t = useApp({ platform });
  afterEach(async () => {
    await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
    await t.sql('DROP FUNCTION IF EXISTS on_insert CASCADE');
    await closeApps();
  });
  const saveThen = (next, app = t) => {
    app.script.handler = async (tools) => (await tools.charges.save({}), next(tools));
  };

  test.each([200, 303, 402, 409])('a returned %i is committed and stored', async (status) => {
    saveThen(({ response }) => void response.status(status));
    expect((await t.post('/passthrough')).status).toBe(status);
    expect(await kept(t)).toEqual(BOTH);
  });

  test('the write and the record come from one transaction, and are unseen until it commits', async () => {
    const held = gate();
    await t.sql(trigger('idempotency_keys', 'UPDATE charges SET amount = 7'));
    saveThen(held.pass);
    const answer = t.post('/run');
    await held.reached;
    expect([await kept(t), await t.locks()]).toEqual([NEITHER, 1]);
    held.open();
    await answer;
    // The trigger could reach the row only from within the transaction that inserted it.
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 7 }]);
  });

  test('no byte leaves before the commit, even when the route flushes', async () => {
    await t.sql(trigger('charges', 'PERFORM pg_sleep(0.3)', 'INITIALLY DEFERRED'));
    saveThen(({ response }) => {
      const raw = response.raw ?? response;
      raw.flushHeaders();
      raw.write('a');
      raw.end('b');
    });
    const headers = { 'idempotency-key': newKey(), 'x-client': 'alice' };
    const response = await fetch(`${t.url}/res`, { method: 'POST', headers });
    expect(await kept(t)).toEqual(BOTH);
    expect(await response.text()).toBe('ab');
  });

  test.each([
    ['throws a 400', 400, () => Promise.reject(new BadRequestException())],
    ['throws an error', 500, () => Promise.reject(new Error('boom'))],
    ['breaks a constraint', 500, ({ dataSource }) => dataSource.query('SELECT 1 / 0')],
    ['returns a 502', 502, ({ response }) => void response.status(502)],
    ['returns what cannot be serialized', 500, () => ({ amount: 1n })],
    ['returns a file that fails', 500, () => new StreamableFile(Readable.from(failing()))],
  ])('a handler that %s is rolled back, and its %i is stored', async (_, status, then) => {
    const key = newKey();
    saveThen(then);
    const first = await t.post('/passthrough', { key });
    expect([first.status, await kept(t)]).toEqual([status, ONLY_THE_ANSWER]);
    expect(await t.post('/passthrough', { key })).toMatchObject({
      status,
      text: first.text,
      replayed: true,
    });
  });

  test('a half-written answer does not leak into the error', async () => {
    saveThen(({ response }) => {
      (response.raw ?? response).write('half');
      throw new BadRequestException();
    });
    expect((await t.post('/res')).json).toEqual({ message: 'Bad Request', statusCode: 400 });
  });

  test('a piped stream that fails is rolled back', async () => {
    saveThen(
      ({ response }) => (Readable.from(failing()).pipe(response.raw ?? response), sleep(50)),
    );
    expect((await t.post('/res')).status).toBe(500);
    expect(await t.charges()).toBe(0);
  });

  test('a stream that stops because the client hung up is rolled back and not stored', async () => {
    const [held, key, hangUp] = [gate(), newKey(), new AbortController()];
    saveThen(({ response, run }) => {
      if (run > 1) return void response.send('done');
      const source = new Readable({ read: () => void held.pass() });
      const raw = response.raw ?? response;
      raw.socket.once('close', () => source.destroy());
      source.pipe(raw);
    });
    const first = t.post('/res', { key, signal: hangUp.signal }).catch(() => {});
    await held.reached;
    hangUp.abort();
    await first.then(() => until(() => t.outcomes.length));
    expect(await kept(t)).toEqual(NEITHER);
    expect([(await t.post('/res', { key })).text, await kept(t)]).toEqual(['done', BOTH]);
  });

  test('a throw is rolled back even if an interceptor answers 201 for it', async () => {
    const own = await oneApp({
      platform,
      decorators: [intercepting(catchError(() => of({ ok: false })))],
    });
    saveThen(() => Promise.reject(new Error('boom')), own);
    expect((await own.post('/run')).json).toEqual({ ok: false });
    expect(await kept(own)).toEqual(ONLY_THE_ANSWER);
  });

  test('an interceptor that fails after the handler rolls it back', async () => {
    const own = await oneApp({
      platform,
      decorators: [
        intercepting(
          map(() => {
            throw new BadRequestException();
          }),
        ),
      ],
    });
    expect((await own.post('/run')).status).toBe(400);
    expect(await kept(own)).toEqual(ONLY_THE_ANSWER);
  });

  test('a body that a pipe rejects is not stored, so the corrected request may use the key', async () => {
    const positive = {
      transform: (body) => (body.amount < 0 ? Promise.reject(new BadRequestException()) : body),
    };
    const [own, key] = [await oneApp({ platform, decorators: [UsePipes(positive)] }), newKey()];
    expect((await own.post('/run', { key, body: { amount: -1 } })).status).toBe(400);
    expect((await own.post('/run', { key, body: { amount: 1 } })).status).toBe(201);
  });

  test.each([
    ...[408, 425, 429, 503].map((status) => [
      `a thrown ${status}`,
      status,
      () => Promise.reject(new HttpException('', status)),
    ]),
    ['a returned 429', 429, ({ response }) => void response.status(429)],
    ['a deadlock', 503, ({ dataSource }) => dataSource.query(raise('40P01'))],
    ['a serialization failure', 503, ({ dataSource }) => dataSource.query(raise('40001'))],
    [
      'a wrapped deadlock',
      503,
      ({ dataSource }) =>
        dataSource.query(raise('40P01')).catch(() => Promise.reject(new Error('wrapped'))),
    ],
  ])('%s is rolled back and not stored', async (_, status, then) => {
    const key = newKey();
    saveThen((tools) => (tools.run === 1 ? then(tools) : 'done'));
    expect([(await t.post('/passthrough', { key })).status, await kept(t)]).toEqual([
      status,
      NEITHER,
    ]);
    expect([(await t.post('/passthrough', { key })).text, await kept(t)]).toEqual(['done', BOTH]);
  });

  test('storeIf lets a 5xx run again, and cannot unstore a success', async () => {
    const [own, key] = [await oneApp({ platform, route: { storeIf: () => false } }), newKey()];
    saveThen(({ run }) => (run === 1 ? Promise.reject(new Error('boom')) : 'done'), own);
    expect([(await own.post('/run', { key })).status, await kept(own)]).toEqual([500, NEITHER]);
    expect([(await own.post('/run', { key })).status, await kept(own)]).toEqual([201, BOTH]);
  });

  test.each([
    ['an error', 504, () => throwError(() => new GatewayTimeoutException())],
    ['a success', 503, () => of('pending')],
  ])(
    '%s from a timeout interceptor: rolled back, not stored, and so is what the handler writes later',
    async (_, status, fallback) => {
      const held = gate();
      // As timeout() does, but once the handler has written, however long that takes.
      const giveUp = raceWith(from(held.reached).pipe(mergeMap(fallback)));
      const own = await oneApp({ platform, decorators: [intercepting(giveUp)] });
      let late;
      saveThen(
        ({ charges }) =>
          held
            .pass()
            .then(() => charges.save({}))
            .then((row) => (late = row)),
        own,
      );
      expect((await own.post('/run')).status).toBe(status);
      held.open();
      await until(() => late);
      expect(await kept(own)).toEqual(NEITHER);
    },
  );

  test('an error from middleware while the handler runs is rolled back and not stored', async () => {
    const held = gate();
    const giveUp = (_, response, next) => {
      void held.reached.then(() => response.writeHead(504).end('late'));
      next();
    };
    const own = await oneApp({ platform, setUp: (app) => app.use(giveUp) });
    saveThen(held.pass, own);
    expect(await own.post('/run')).toMatchObject({ status: 504, text: 'late' });
    held.open();
    await sleep(50);
    expect(await kept(own)).toEqual(NEITHER);
  });

  test.each([
    ['/run', () => 'late'],
    ['/res', ({ response }) => void response.status(201).send('late')],
  ])('past timeoutMs, %s is rolled back and answered 503', async (path, answerLate) => {
    const [own, held, key] = [
      await oneApp({ platform, route: { timeoutMs: 1200 } }),
      gate(),
      newKey(),
    ];
    saveThen((tools) => held.pass().then(() => answerLate(tools)), own);
    const { status, json, headers } = await own.post(path, { key });
    expect([status, json.code, headers['retry-after']]).toEqual([503, 'idempotency_timeout', '1']);
    held.open();
    expect((await own.post(path, { key })).text).toBe('late');
    expect(await kept(own)).toEqual(BOTH);
  });

  test('timeoutMs also stops a statement that is running', async () => {
    const own = await oneApp({ platform, route: { timeoutMs: 300 } });
    saveThen(({ dataSource }) => dataSource.query('SELECT pg_sleep(600)'), own);
    expect((await own.post('/run')).status).toBe(503);
    await until(async () => (await own.locks()) === 0);
    expect(await kept(own)).toEqual(NEITHER);
  });

  test('a pipe that outlasts timeoutMs never reaches the handler', async () => {
    const held = gate();
    const own = await oneApp({
      platform,
      route: { timeoutMs: 100 },
      decorators: [UsePipes({ transform: held.pass })],
    });
    expect((await own.post('/run')).status).toBe(503);
    held.open();
    await sleep(50);
    expect(own.script.runs).toBe(0);
  });

  test('an interceptor that outlasts timeoutMs is told so, and never reaches the handler', async () => {
    const held = gate();
    let late;
    // As a queue would, it has lost the request's async context.
    const elsewhere = AsyncResource.bind((next) => lastValueFrom(next.handle()));
    const intercept = (_, next) => (late = held.pass().then(() => elsewhere(next)));
    const own = await oneApp({
      platform,
      route: { timeoutMs: 100 },
      decorators: [UseInterceptors({ intercept })],
    });
    expect((await own.post('/run').finally(held.open)).status).toBe(503);
    await expect(late).rejects.toMatchObject({ code: 'idempotency_timeout' });
    expect(own.script.runs).toBe(0);
  });

  test('an @Res() handler is committed at its end(), and runs on with the pool', async () => {
    const held = gate();
    saveThen(async ({ response, charges }) => {
      response.status(402).send('declined');
      await held.pass();
      await charges.save({});
      throw new Error('too late to matter');
    });
    expect(await t.post('/res')).toMatchObject({ status: 402, text: 'declined' });
    expect(await kept(t)).toEqual(BOTH);
    held.open();
    await until(async () => (await t.charges()) === 2);
  });
});

async function* failing() {
  yield 'half';
  throw new Error('the disk is gone');
}
