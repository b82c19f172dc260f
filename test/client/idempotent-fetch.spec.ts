import { getEventListeners } from 'node:events';
import { ConflictException, HttpException, UseInterceptors } from '@nestjs/common';
import { NoFilesInterceptor } from '@nestjs/platform-express';
import { contentKey, idempotentFetch, UnsettledError } from 'nestjs-idempotency-keys/client';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import nodeFetch from 'node-fetch';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';
import { answerWith, FAULTS, useLossyProxy } from './lossy-proxy.js';

const t = useApp({ options: { waitMs: 0 }, decorators: [UseInterceptors(NoFilesInterceptor())] });
const proxy = useLossyProxy(t);
afterEach(closeApps);

const json = { method: 'POST', headers: { 'content-type': 'application/json' } };
const post = (init?) =>
  idempotentFetch(`${proxy.url}/run`, { ...json, body: '{"amount":5}', baseDelayMs: 1, ...init });
const failureOf = (promise) =>
  promise.then(
    ({ status }) => Promise.reject(new Error(`Resolved with ${status}`)),
    (error) => error,
  );
const statuses = () => proxy.tries.map(({ status }) => status);
const keys = () => [...new Set(proxy.tries.map(({ key }) => key))];

describe('retries with one key', () => {
  test('a call with no key survives a lost answer; the next call is a new operation', async () => {
    proxy.faults.push(FAULTS.lose);
    const pay = () => idempotentFetch(`${proxy.url}/run`, { method: 'POST' });
    expect(await (await pay()).json()).toMatchObject({ amount: 1 });
    expect(keys()).toEqual([expect.stringMatching(/^[\da-f]{8}-[\da-f]{4}-4[\da-f-]{21}$/)]);
    expect(await t.charges()).toBe(1);
    await pay();
    expect(await t.charges()).toBe(2);
  });

  test.each(['lose', 'cut', 'hang', 'stall'])('after the fault "%s"', async (fault) => {
    proxy.faults.push(FAULTS[fault]);
    const response = await post({ timeoutMs: 500 });
    expect(response.headers.get('idempotent-replayed')).toBe('true');
    expect(response.url).toBe(`${proxy.url}/run`);
    expect(await response.json()).toMatchObject({ amount: 5 });
    expect(await t.charges()).toBe(1);
  });

  test.each([200_000, 0])('through node-fetch, with an answer of %i bytes', async (length) => {
    t.script.handler = ({ body }) => String(body.amount).repeat(length);
    proxy.faults.push(FAULTS.lose);
    const response = await post({ fetch: nodeFetch, attempts: 2, timeoutMs: 10_000 });
    expect([response.status, response.url]).toEqual([201, `${proxy.url}/run`]);
    expect(response.headers.get('idempotent-replayed')).toBe('true');
    expect(await response.text()).toBe('5'.repeat(length));
  });

  test.each([408, 425, 429, 503])('after a %i, which is not stored', async (status) => {
    t.script.handler = ({ charges, run }) => {
      if (run === 1) throw new HttpException('later', status);
      return charges.save({});
    };
    await post();
    expect(statuses()).toEqual([status, 201]);
    expect(await t.charges()).toBe(1);
  });

  test('while the first request is in flight, no sooner than Retry-After', async () => {
    const held = gate();
    t.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
    const first = post({ key: 'k' });
    await held.reached;
    const second = post({ key: 'k' });
    await until(() => statuses().includes(409));
    held.open();
    expect(await (await second).text()).toBe(await (await first).text());
    expect(proxy.tries[2].at - proxy.tries[1].at).toBeGreaterThan(990);
    expect(await t.charges()).toBe(1);
  });

  test.each([
    ['Retry-After is hidden', {}, '{"error":{"code":"idempotency_key_in_flight"}}'],
    ['a filter dropped the code', { 'retry-after': '0' }, '{"message":"busy"}'],
  ])('after an in-flight 409 where %s', async (_, headers, body) => {
    proxy.faults.push(answerWith(409, headers, body));
    expect((await post()).status).toBe(201);
  });
});

describe('final answers', () => {
  test('a stored 500 is retried only until its replay shows that it is stored', async () => {
    t.script.handler = () => Promise.reject(new Error('broken'));
    expect((await post()).status).toBe(500);
    expect(statuses()).toEqual([500, 500]);
    expect(t.script.runs).toBe(1);
  });

  test.each([400, 401, 402, 409])("the handler's %i is not retried", async (status) => {
    t.script.handler = () => Promise.reject(new HttpException('no', status));
    expect(await (await post()).json()).toMatchObject({ message: 'no' });
    expect(statuses()).toEqual([status]);
  });

  test('a replayed 409 is final, whatever it says', async () => {
    t.script.handler = () => Promise.reject(new ConflictException('idempotency_key_in_flight'));
    expect((await post()).status).toBe(409);
    expect(statuses()).toEqual([409, 409]);
  });

  test('a reused key is not retried', async () => {
    await post({ key: 'k' });
    expect((await post({ key: 'k', body: '{"amount":6}' })).status).toBe(422);
    expect(statuses()).toEqual([201, 422]);
  });

  test('an answer stays readable after an abort, and no listener is left', async () => {
    const controller = new AbortController();
    proxy.faults.push(FAULTS.lose, FAULTS.lose, FAULTS.lose);
    const response = await post({ signal: controller.signal });
    // The one that `new Request()` adds goes when the request is collected.
    expect(getEventListeners(controller.signal, 'abort').length).toBeLessThanOrEqual(1);
    controller.abort();
    expect(await response.json()).toMatchObject({ amount: 5 });
  });
});

describe('giving up', () => {
  test('the error carries the key, which later fetches the answer', async () => {
    proxy.faults.push(FAULTS.lose, FAULTS.lose);
    const error = await failureOf(post({ attempts: 2 }));
    expect(error).toBeInstanceOf(UnsettledError);
    expect(error).toMatchObject({ reason: 'attempts', attempts: 2, key: keys()[0] });
    expect(error.message).toContain(error.key);
    expect(error.cause.message).toBe('fetch failed');
    expect((await post({ key: error.key })).status).toBe(201);
    expect(await t.charges()).toBe(1);
  });

  test("the error carries the last answer, or the timeout's name", async () => {
    proxy.faults.push(answerWith(502, {}, 'bad gateway'), FAULTS.hang);
    expect(await (await failureOf(post({ attempts: 1 }))).response.text()).toBe('bad gateway');
    const { cause } = await failureOf(post({ attempts: 1, timeoutMs: 300 }));
    expect(cause.message).toContain('timeoutMs (300 ms)');
    await until(() => statuses().every(Boolean));
  });

  test('at once on an unknown outcome', async () => {
    const store = new MemoryStore();
    const { claim } = await store.claim({ id: { clientId: 'all', key: 'k' }, ttlMs: 60_000 });
    await claim.abandon();
    const { url } = await oneApp({ options: { store, clientId: 'all' } });
    const error = await failureOf(idempotentFetch(`${url}/run`, { method: 'POST', key: 'k' }));
    expect(error).toMatchObject({ reason: 'outcome_unknown', attempts: 1, key: 'k' });
  });

  test.each([401, 403])('a %i after a lost answer does not pass for a refusal', async (status) => {
    proxy.faults.push(FAULTS.lose, answerWith(status));
    expect(await failureOf(post())).toMatchObject({ reason: 'unauthorized', key: keys()[0] });
    expect(await t.charges()).toBe(1);
  });

  test.each([
    ['a try', FAULTS.hang],
    ['a pause', answerWith(503, { 'retry-after': '3600' })],
  ])('on an abort during %s', async (_, fault) => {
    const controller = new AbortController();
    proxy.faults.push((response) => (fault(response), setTimeout(() => controller.abort(), 100)));
    const { signal } = controller;
    const error = await failureOf(post({ signal, timeoutMs: 1e7, maxDelayMs: 1e7 }));
    expect(error).toMatchObject({ reason: 'aborted', key: keys()[0], cause: signal.reason });
    expect(proxy.tries).toHaveLength(1);
  });

  test('an abort before anything was sent rejects as fetch() does', async () => {
    const signal = AbortSignal.timeout(20);
    expect(await failureOf(post({ signal, body: new ReadableStream() }))).toBe(signal.reason);
    expect(await failureOf(post({ signal }))).toBe(signal.reason);
    expect(proxy.tries).toEqual([]);
  });
});

describe('bodies and keys', () => {
  const form = () => {
    const data = new FormData();
    data.append('amount', '5');
    return data;
  };

  test.each([
    ['a stream', () => ({ body: new Blob(['{"amount":5}']).stream() })],
    ['FormData', () => ({ headers: {}, body: form() })],
    ['URLSearchParams', () => ({ headers: {}, body: new URLSearchParams({ amount: '5' }) })],
  ])('%s is resent byte for byte, and has a stable content key', async (_, init) => {
    proxy.faults.push(FAULTS.lose);
    await post({ ...init(), key: contentKey });
    expect(proxy.tries[1].body).toEqual(proxy.tries[0].body);
    await post({ ...init(), key: contentKey });
    expect(statuses()).toEqual([201, 201, 201]);
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 5 }]);
  });

  test.each([
    ['POST', '{"amount":5}'],
    ['POST', undefined],
    ['GET', undefined],
  ])('a Request is resent: %s with the body %s', async (method, body) => {
    proxy.faults.push(FAULTS.lose);
    await idempotentFetch(new Request(`${proxy.url}/run`, { ...json, method, body }));
    expect(proxy.tries.map((seen) => String(seen.body))).toEqual([body ?? '', body ?? '']);
  });

  test.each([' padded ', 'a, b', '"quoted"', 'back\\slash "x"'])(
    'the key %j reaches the store unchanged',
    async (key) => {
      await post({ key });
      expect(await t.sql('SELECT key FROM idempotency_keys')).toEqual([{ key }]);
    },
  );

  test('a key already in the headers is kept, under any header name', async () => {
    proxy.faults.push(FAULTS.lose);
    const headers = { ...json.headers, 'X-Key': '"a \\"b\\""' };
    const error = await failureOf(post({ headers, keyHeader: 'X-Key', attempts: 1 }));
    expect(error.key).toBe('a "b"');
    expect(proxy.tries[0]).toMatchObject({
      key: undefined,
      headers: { 'x-key': headers['X-Key'] },
    });
  });

  test.each([
    [{ key: '' }, '"key" must be 1 to 255 printable'],
    [{ key: null }, '"key" must be 1 to 255 printable'],
    [{ key: 'a\r\nb' }, '"key" must be 1 to 255 printable'],
    [{ key: () => 'x'.repeat(256) }, '"key" must be 1 to 255 printable'],
    [{ key: 'a', headers: { 'idempotency-key': 'b' } }, 'left out when the Idempotency-Key'],
    [{ attempts: 0 }, '"attempts" must be an integer from 1'],
    [{ timeoutMs: 2 ** 31 }, '"timeoutMs" must be an integer'],
    [{ fetch: 'yes' }, '"fetch" must be a function'],
    [{ method: 'GET' }, 'cannot have body'],
  ])('%j is refused before anything is sent', async (init, message) => {
    expect((await failureOf(post(init))).message).toContain(message);
    expect(proxy.tries).toEqual([]);
  });
});
