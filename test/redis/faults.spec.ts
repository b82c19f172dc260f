import { HttpException } from '@nestjs/common';
import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { newKey } from '../support/http-client.js';
import { startRedis } from '../support/redis.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

let redis, admin, key;
beforeEach(async () => {
  redis = await startRedis({ appendfsync: 'always' });
  admin = redis.connect();
  key = newKey();
});
afterEach(() => closeApps().then(() => redis.stop()));

async function start({ route, client: clientOptions, setUp } = {}) {
  const client = redis.connect(clientOptions);
  const store = () => new RedisStore(client, { leaseMs: 300 });
  const t = await oneApp({ store, setUp, route: { waitMs: 0, ...route } });
  const connected = () => until(() => client.status === 'ready');
  const state = async () => (await t.idempotency.find({ clientId: 'alice', key }))?.state;
  await connected();
  return { ...t, client, connected, state, try: (body) => t.post('/run', { key, body }) };
}

function holdHandler(t) {
  const held = gate();
  t.script.handler = () => held.pass().then(() => 'done');
  return held;
}

const refusal = ({ status, json, headers }) => [status, json.code, headers['retry-after']];
const UNAVAILABLE = [503, 'idempotency_unavailable', '1'];
const UNKNOWN = [409, 'idempotency_outcome_unknown', undefined];

test('the answer replaces the claim, and Redis expires it after 24 hours', async () => {
  const t = await start();
  t.script.handler = ({ run }) => ({ run });
  await t.try();
  expect((await t.try()).json).toEqual({ run: 1 });
  expect(await admin.keys('*')).toEqual([`idempotency:alice:${key}`]);
  const ttl = await admin.ttl(`idempotency:alice:${key}`);
  expect(ttl).toBeGreaterThan(86_300);
  expect(ttl).toBeLessThanOrEqual(86_400);
  expect(await t.idempotency.prune()).toBe(0);
});

test('timeoutMs passes between the return of the handler and its answer: 503, and no second run', async () => {
  const slowFilter = {
    catch: (error, host) =>
      sleep(20).then(() =>
        host.getArgByIndex(1).status(error.getStatus()).json(error.getResponse()),
      ),
  };
  const setUp = (app) => app.useGlobalFilters(slowFilter);
  const t = await start({ route: { timeoutMs: 100 }, setUp });
  const sent = [];
  // Express asks for the tag of each body that it sends.
  t.app.set('etag', (body) => void sent.push(String(body)));
  t.script.handler = () => {
    const paid = sleep(1, 'paid');
    // Both timers are then due in one turn, the handler's first.
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 150);
    return paid;
  };
  expect(refusal(await t.try())).toEqual([503, 'idempotency_timeout', '1']);
  await until(async () => (await t.state()) === 'unknown');
  expect([refusal(await t.try()), t.script.runs]).toEqual([UNKNOWN, 1]);
  expect(sent).not.toContain('paid');
});

test.each(['json', 'send'])('middleware that wraps %s() sees the whole call', async (name) => {
  const wrap = (_, response, next) => {
    const own = response[name].bind(response);
    response[name] = (body) => (own(body), lengths.push(response.get('content-length')));
    next();
  };
  const lengths = [];
  const t = await oneApp({ store: () => new RedisStore(admin), setUp: (app) => app.use(wrap) });
  t.script.handler = () => ({ paid: 1 });
  expect([(await t.post('/run')).json, lengths]).toEqual([{ paid: 1 }, ['10']]);
});

test('Express fails as it sends the answer: its 500 is stored', async () => {
  const t = await start();
  const etag = (body) => (String(body) === 'paid' ? BigInt(0.5) : undefined);
  t.app.set('etag', etag);
  t.script.handler = () => 'paid';
  expect(await t.try()).toMatchObject({ status: 500, replayed: false });
  expect(await t.try()).toMatchObject({ status: 500, replayed: true });
});

test('Redis is down before the claim: 503 and no run, then the same key works', async () => {
  const t = await start();
  await redis.kill();
  expect(refusal(await t.try())).toEqual(UNAVAILABLE);
  expect(t.script.runs).toBe(0);

  await redis.start();
  await t.connected();
  await until(async () => (await t.try()).status === 201);
  expect(t.script.runs).toBe(1);
});

test('Redis is frozen before the claim: 503, and the late claim does not block the key', async () => {
  const t = await start({ route: { timeoutMs: 1_000 } });
  redis.signal('SIGSTOP');
  expect(refusal(await t.try())).toEqual(UNAVAILABLE);
  redis.signal('SIGCONT');
  await until(async () => (await t.state()) === undefined);
  expect(t.script.runs).toBe(0);
  expect((await t.try()).status).toBe(201);
});

test('Redis is full: 503 and no run', async () => {
  const t = await start();
  await admin.config('SET', 'maxmemory', 1);
  expect(refusal(await t.try())).toEqual(UNAVAILABLE);
  expect(t.script.runs).toBe(0);
});

test('Redis fills up: each handler that ran has its answer stored, and the rest do not run', async () => {
  const t = await start();
  t.script.handler = () => 'x'.repeat(200_000);
  await t.try();
  const used = Number(/used_memory:(\d+)/.exec(await admin.info('memory'))[1]);
  await admin.config('SET', 'maxmemory', used + 1_000_000);
  const statuses = [];
  for (let i = 0; i < 15; i++) statuses.push((await t.post('/run')).status);
  expect(new Set(statuses)).toEqual(new Set([201, 503]));
  expect(t.script.runs).toBe(1 + statuses.filter((status) => status === 201).length);
});

test('Redis fills up under a handler: it keeps its lease, and its answer is replayed', async () => {
  const t = await start();
  const held = holdHandler(t);
  const answer = t.try();
  await held.reached;
  await admin.config('SET', 'maxmemory', 1);
  await sleep(400);
  expect(await t.state()).toBe('in_flight');
  held.open();
  expect((await answer).status).toBe(201);
  expect(await t.try()).toMatchObject({ replayed: true, text: 'done' });
});

describe('Redis goes down after the handler', () => {
  async function loseRedis(t) {
    const held = holdHandler(t);
    const answer = t.try();
    await held.reached;
    await redis.kill();
    await until(() => t.client.status !== 'ready');
    held.open();
    expect(refusal(await answer)).toEqual(UNAVAILABLE);
    await redis.start();
    await t.connected();
  }

  test('the answer is lost, and the key is not freed', async () => {
    const t = await start({ client: { enableOfflineQueue: false } });
    await loseRedis(t);
    await until(async () => (await t.state()) !== 'in_flight');
    expect(refusal(await t.try())).toEqual(UNKNOWN);
    expect(t.script.runs).toBe(1);
  });

  test('an answer that ioredis still delivers is replayed', async () => {
    const t = await start({ client: { maxRetriesPerRequest: null } });
    await loseRedis(t);
    await until(async () => (await t.state()) === 'finished');
    expect(await t.try()).toMatchObject({ replayed: true, text: 'done' });
    expect(t.script.runs).toBe(1);
  });
});

test('a claim that is sent again, because its reply was lost, still belongs to its owner', async () => {
  const t = await start();
  await t.post('/run');
  t.client.stream.pause();
  const answer = t.try();
  await until(() => admin.exists(`idempotency:alice:${key}`));
  t.client.stream.destroy();
  expect(await answer).toMatchObject({ status: 201, replayed: false });
});

test('an answer that is sent again, because its reply was lost, still counts as stored', async () => {
  const t = await start();
  await t.post('/run');
  const [held, callback] = [gate(), gate()];
  t.script.handler = async ({ idempotency }) => {
    idempotency.afterCommit(() => void callback.pass());
    await held.pass();
  };
  const answer = t.try();
  await held.reached;
  t.client.stream.pause();
  held.open();
  await until(async () => (await admin.get(`idempotency:alice:${key}`)).startsWith('record'));
  t.client.stream.destroy();
  expect(await answer).toMatchObject({ status: 201, replayed: false });
  await callback.reached;
});

test('finished keys survive a crash of Redis, with the append-only file', async () => {
  const t = await start();
  const first = await t.try();
  await redis.kill();
  await until(() => t.client.status !== 'ready');
  await redis.start();
  await t.connected();
  expect(await t.try()).toMatchObject({ replayed: true, text: first.text });
});

test('the script cache is flushed before, during and after a request', async () => {
  const t = await start();
  await t.post('/run');
  const held = holdHandler(t);
  await admin.script('FLUSH');
  const answer = t.try();
  await held.reached;
  await admin.script('FLUSH');
  held.open();
  expect((await answer).status).toBe(201);
  await admin.script('FLUSH');
  expect(await t.try()).toMatchObject({ replayed: true, text: 'done' });
});

test('a refused duplicate changes neither the record nor its expiry', async () => {
  const t = await start();
  const name = `idempotency:alice:${key}`;
  const stored = () => Promise.all([admin.get(name), admin.pexpiretime(name)]);
  await t.try({ amount: 1 });
  const before = await stored();
  await sleep(20);
  expect((await t.try({ amount: 2 })).status).toBe(422);
  expect((await t.try({ amount: 1 })).replayed).toBe(true);
  expect(await stored()).toEqual(before);
});

test('after a timeout the outcome is unknown, even once the handler has ended', async () => {
  const t = await start({ route: { timeoutMs: 1_000 } });
  const held = holdHandler(t);
  expect((await t.try()).json.code).toBe('idempotency_timeout');
  expect(refusal(await t.try())).toEqual(UNKNOWN);
  held.open();
  await sleep(400);
  expect(refusal(await t.try())).toEqual(UNKNOWN);
  expect(t.script.runs).toBe(1);
});

describe('an answer that is too large does not free the key', () => {
  const large = 'x'.repeat(2_000);

  test.each([
    ['/run', () => large],
    ['/res', ({ response }) => response.send(large)],
    ['/res', ({ response }) => void setTimeout(() => response.send(large), 10)],
  ])('%s: %p', async (path, handler) => {
    const t = await start({ route: { maxResponseBytes: 1_000 } });
    t.script.handler = handler;
    expect((await t.post(path, { key })).json.code).toBe('idempotency_response_too_large');
    expect(await t.post(path, { key })).toMatchObject({ status: 500, replayed: true });
    expect(t.script.runs).toBe(1);
  });

  test('even where failures may run again', async () => {
    const t = await start({ route: { maxResponseBytes: 1_000, storeIf: () => false } });
    t.script.handler = () => large;
    expect((await t.try()).json.code).toBe('idempotency_response_too_large');
    expect(refusal(await t.try())).toEqual(UNKNOWN);
  });

  test('run()', async () => {
    const { idempotency } = await start();
    const run = () => idempotency.run({ clientId: 'a', key, maxResponseBytes: 9 }, () => large);
    await expect(run()).rejects.toMatchObject({ code: 'idempotency_response_too_large' });
    await expect(run()).rejects.toMatchObject({ code: 'idempotency_outcome_unknown' });
  });
});

test('a failure is stored, and only "try again" frees the key', async () => {
  const t = await start();
  t.script.handler = ({ run }) => {
    throw run === 1 ? new HttpException('Busy', 429) : new Error('Broken');
  };
  expect((await t.try()).status).toBe(429);
  expect(await t.try()).toMatchObject({ status: 500, replayed: false });
  expect(await t.try()).toMatchObject({ status: 500, replayed: true });
});
