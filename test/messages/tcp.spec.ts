import { BadRequestException, HttpException, UseInterceptors, UsePipes } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { RpcException } from '@nestjs/microservices';
import { catchError, map, of, timeout } from 'rxjs';
import { consumer, failNextCommit, failsOnce } from '../support/scripted.consumer.js';
import { scripted } from '../support/scripted.controller.js';
import { gate } from '../support/waiting.js';
import { closeTcp, m1, replying, startTcp } from './tcp.js';

afterEach(closeTcp);

test.each([
  ['an entity', ({ save }) => save(), [{ id: 1, amount: 1, reference: null }]],
  ['a falsy value', () => 0, [0]],
  ['a date', () => new Date(0), ['1970-01-01T00:00:00.000Z']],
  ['a stream', () => of('a', null, 'c'), ['a', null, 'c']],
  ['nothing', () => {}, []],
])('a duplicate request gets the stored reply: %s', async (_, handler, replies) => {
  const billing = replying({ handler });
  const t = await startTcp([billing]);
  expect([await t.ask(m1), await t.ask(m1)]).toEqual([replies, replies]);
  expect(billing.runs).toBe(1);
});

// Part of the stored format. The hash is of ["message","charge",{"id":"m1"}].
test("a message's row", async () => {
  const t = await startTcp([replying({ handler: () => of('a', undefined) })]);
  await t.ask(m1);
  expect(
    await t.sql(`SELECT client_id, key, encode(fingerprint, 'hex') AS fingerprint,
                     convert_from(body, 'UTF8') AS body FROM idempotency_keys`),
  ).toEqual([
    {
      client_id: 'consumer:Billing.handle',
      key: 'm1',
      fingerprint: '79eb52dbc0fd4f6d4a4972e279f0a919332c1730c9b4ba441b55efa2b7d850ca',
      body: '[{"value":"a"},{}]',
    },
  ]);
});

test('twenty duplicates at once run once, and all get the reply', async () => {
  const t = await startTcp([replying()]);
  const replies = await Promise.all(Array.from({ length: 20 }, () => t.ask(m1)));
  expect(replies.map(([{ id }]) => id)).toEqual(Array(20).fill(1));
  expect(await t.charges()).toBe(1);
});

test('a failure is rolled back and not stored', async () => {
  const t = await startTcp([replying({ handler: failsOnce })]);
  expect(await t.ask(m1)).toMatchObject({ status: 'error' });
  expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  expect(await t.ask(m1)).toHaveLength(1);
  expect(await t.charges()).toBe(1);
});

test.each([
  [402, new RpcException('Declined'), ['undo', 'dead letter']],
  [402, new HttpException('Try again', 503), []],
  [500, new RpcException('Broken'), []],
])('a %d that an interceptor turns into %p leads to %p', async (status, mapped, expected) => {
  const seen = [];
  const handler = async ({ idempotency }) => {
    await idempotency.step('reserve', () => {}, { undo: () => seen.push('undo') });
    throw new HttpException('No', status);
  };
  const intercept = (_, next) => next.handle().pipe(catchError(() => Promise.reject(mapped)));
  const t = await startTcp([replying({ handler, decorators: [UseInterceptors({ intercept })] })]);
  await t.ask(m1);
  expect([...seen, ...t.deadLetters.map(() => 'dead letter')]).toEqual(expected);
});

test('no reply leaves before the commit has succeeded', async () => {
  const t = await startTcp([replying()]);
  await failNextCommit(t);
  expect(await t.ask(m1)).toMatchObject({ code: 'idempotency_transaction_failed' });
  expect(await t.charges()).toBe(0);
});

test('refusals reach the sender with their code, and the hook', async () => {
  const t = await startTcp([replying()]);
  await t.ask(m1);
  const refusals = [
    [{}, 'idempotency_key_missing'],
    [{ id: 1.5 }, 'idempotency_key_invalid'],
    [{ ...m1, amount: 2 }, 'idempotency_key_reused'],
  ];
  for (const [data, code] of refusals) expect(await t.ask(data)).toMatchObject({ code });
  expect(t.deadLetters).toEqual(refusals.map(([data, reason]) => ({ data, reason })));
  expect(await t.charges()).toBe(1);
});

test('a missing key table makes no dead letter, and the sender is told to retry', async () => {
  const t = await startTcp([replying()]);
  await t.sql('ALTER TABLE idempotency_keys RENAME TO away');
  expect([await t.ask(m1), t.deadLetters]).toMatchObject([{ code: 'idempotency_unavailable' }, []]);
});

test('a message with no id names the key function that found none', async () => {
  const t = await startTcp([replying()]);
  expect((await t.ask({})).message).toContain('"key" function of @Idempotent() returned nothing');
});

test('a reply that is too large is rolled back, and reported as hopeless', async () => {
  const t = await startTcp([replying({ options: { maxResponseBytes: 10 } })]);
  expect(await t.ask(m1)).toMatchObject({ code: 'idempotency_response_too_large' });
  expect([t.deadLetters.length, await t.charges()]).toEqual([1, 0]);
});

test.each([
  [new BadRequestException('No'), 1],
  [new RpcException('No'), 1],
  [new Error('The database is down'), 0],
])('a pipe that throws %p makes %d dead letters', async (error, count) => {
  const pipe = UsePipes({ transform: () => Promise.reject(error) });
  const t = await startTcp([replying({ decorators: [pipe] })]);
  await t.ask(m1);
  expect([t.deadLetters.length, await t.records()]).toEqual([count, 0]);
});

test.each([
  ['failed', catchError(() => of('fine')), () => Promise.reject(new Error('No'))],
  ['is still running', timeout({ first: 300, with: () => of('fine') }), (held) => held.pass()],
])('an interceptor cannot commit for a handler that %s', async (_, operator, rest) => {
  const decorators = [UseInterceptors({ intercept: (_, next) => next.handle().pipe(operator) })];
  const held = gate();
  const handler = ({ save }) => save().then(() => rest(held));
  const t = await startTcp([replying({ decorators, handler })]);
  expect(await t.ask(m1)).toMatchObject({ status: 'error' });
  expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  held.open();
});

test('a timeout rolls back, and the same id can run again', async () => {
  const handler = ({ save, run }) => save().then(() => (run === 1 ? gate().pass() : 'done'));
  const t = await startTcp([replying({ handler, options: { timeoutMs: 1_500 } })]);
  expect(await t.ask(m1)).toMatchObject({ code: 'idempotency_timeout' });
  expect(await t.ask(m1)).toEqual(['done']);
  expect(await t.charges()).toBe(1);
});

test('with required: false, a message without an id runs each time', async () => {
  const t = await startTcp([replying({ options: { required: false } })]);
  await Promise.all([t.ask({}), t.ask({})]);
  expect([await t.charges(), await t.records()]).toEqual([2, 0]);
});

test('a fingerprint function says what a duplicate must match', async () => {
  const fingerprint = (context) => context.switchToRpc().getData().amount;
  const t = await startTcp([replying({ options: { fingerprint } })]);
  for (const data of [{ sentAt: 1 }, { sentAt: 2 }, { amount: 2 }]) await t.ask({ ...m1, ...data });
  expect(t.types()).toEqual(['executed', 'replayed', 'mismatched']);
});

test('the key can travel as packet metadata', async () => {
  const t = await startTcp([consumer({ replies: true })]);
  t.client.setOnDispatchHook((packet) => (packet.metadata = { 'Idempotency-Key': 'm1' }));
  expect(await t.ask({})).toEqual(await t.ask({}));
  expect(t.types()).toEqual(['executed', 'replayed']);
});

test('deriveKey() and afterCommit() work in a consumer', async () => {
  const [derived, told] = [[], []];
  const handler = (tools) => {
    derived.push(tools.idempotency.deriveKey('charge'));
    tools.idempotency.afterCommit(() => told.push(tools.run));
    return failsOnce(tools);
  };
  const t = await startTcp([replying({ handler })]);
  for (let i = 0; i < 3; i++) await t.ask(m1);
  expect(derived).toEqual([derived[0], derived[0]]);
  expect(told).toEqual([2]);
});

describe.each([false, true])('a hybrid app, inheritAppConfig: %p', (inheritAppConfig) => {
  const hybrid = { inheritAppConfig };

  test("a message never meets the module's HTTP options, nor a client its scope", async () => {
    const seen = new Set();
    const forHttp = (pick) => (context) => (
      seen.add(context.getType()),
      pick(context.switchToHttp().getRequest())
    );
    const options = {
      clientId: forHttp(({ headers }) => headers['x-client']),
      key: forHttp(({ headers }) => headers['idempotency-key']),
      fingerprint: forHttp(({ url }) => url),
      required: false,
    };
    const controllers = [scripted().controller];
    const billing = replying({ options: { consumer: 'billing' } });
    const t = await startTcp([billing], { hybrid, options, controllers });
    await t.ask(m1);
    expect(await t.ask({})).toMatchObject({ code: 'idempotency_key_missing' });
    for (const client of ['billing', 'consumer:billing']) {
      expect(await t.post('/run', { client, key: 'm1' })).toMatchObject({
        status: 201,
        replayed: false,
      });
    }
    expect([...seen]).toEqual(['http']);
    expect(await t.charges()).toBe(3);
  });

  test('a global interceptor shapes the reply once', async () => {
    let calls = 0;
    const intercept = (_, next) => next.handle().pipe(map((data) => ({ data, call: ++calls })));
    const providers = [{ provide: APP_INTERCEPTOR, useValue: { intercept } }];
    const t = await startTcp([replying({ handler: () => 'done' })], { hybrid, providers });
    const replies = [inheritAppConfig ? { data: 'done', call: 1 } : 'done'];
    expect([await t.ask(m1), await t.ask(m1)]).toEqual([replies, replies]);
  });
});
