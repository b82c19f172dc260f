import { Engine } from '../../libs/idempotency/src/core/engine.js';
import { logs } from '../support/app.js';
import { watchNextClaim } from '../support/claims.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, sleep, until } from '../support/waiting.js';

afterEach(closeApps);
const many = (count, make) => Promise.all(Array.from({ length: count }, (_, i) => make(i)));
const unavailable = {
  status: 503,
  headers: { 'retry-after': '1' },
  json: { code: 'idempotency_unavailable' },
};

describe('the pool', () => {
  test('keeps its last connection for other routes', async () => {
    const [t, held] = [await oneApp({ typeorm: { poolSize: 3 } }), gate()];
    let saves = 0;
    t.script.handler = async ({ charges, body }) => {
      await charges.save({});
      saves++;
      return body ?? held.pass();
    };
    const keyed = many(6, () => t.post('/run'));
    await until(() => t.script.runs === 6 && saves === 2);
    expect((await t.post('/plain', { body: {} })).status).toBe(201);
    expect([saves, await t.openTransactions()]).toEqual([3, 2]);
    held.open();
    await keyed;
  });

  test('is not used by waiting duplicates, here or on another instance', async () => {
    const config = { typeorm: { poolSize: 3 }, route: { waitMs: 30_000 } };
    const [one, held, key] = [await oneApp(config), gate(), newKey()];
    const two = await oneApp({ ...config, database: one.database });
    one.script.handler = ({ run }) => run === 1 && held.pass();
    const first = one.post('/run', { key });
    await held.reached;
    const storm = many(100, (i) => [one, two][i % 2].post('/run', { key }));
    await sleep(200);
    expect([(await one.post('/run')).status, (await two.post('/run')).status]).toEqual([201, 201]);
    // The one connection is the other key's.
    expect(two.dataSource.driver.master.totalCount).toBe(1);
    held.open();
    await first;
    expect((await storm).every((answer) => answer.replayed)).toBe(true);
  });

  test('with no connection free in time: 503, and the key can run again', async () => {
    const t = await oneApp({ typeorm: { poolSize: 1 }, route: { timeoutMs: 200 } });
    const hog = t.dataSource.createQueryRunner();
    await hog.connect();
    const key = newKey();
    expect((await t.post('/run', { key })).status).toBe(503);
    await hog.release();
    await until(async () => (await t.post('/run', { key })).status === 201);
    expect(await t.charges()).toBe(1);
  });
});

describe('a broken connection', () => {
  let proxy, t;
  beforeEach(async () => {
    const database = await createDatabase();
    proxy = await TcpProxy.start(database.url);
    t = await oneApp({ database, typeorm: { url: proxy.url, synchronize: true } });
    await t.reset();
  });
  afterEach(() => closeApps().then(() => proxy.stop()));

  test('before the claim: 503, and the handler does not run', async () => {
    proxy.refuse();
    expect(await t.post('/run')).toMatchObject(unavailable);
    expect(t.script.runs).toBe(0);
    proxy.accept();
    expect((await t.post('/run')).status).toBe(201);
  });

  test.each([
    ['before', 0, false],
    ['after', 1, true],
  ])('just %s COMMIT: 503, and the retry ends with one charge', async (when, charges, replayed) => {
    const key = newKey();
    void proxy.cutAtCommit(when, key);
    expect(await t.post('/run', { key })).toMatchObject(unavailable);
    expect([await t.charges(), await t.records()]).toEqual([charges, charges]);
    expect(await t.post('/run', { key })).toMatchObject({ status: 201, replayed });
    expect(await t.charges()).toBe(1);
  });

  test.each([
    ['writes on', ({ charges }) => charges.save({})],
    ['returns', () => 'paid'],
  ])(
    'while the handler sleeps and then %s: the first error is logged, and the key can be retried',
    async (_, then) => {
      const [held, key] = [gate(), newKey()];
      t.script.handler = (tools) =>
        tools.dataSource.transaction(() =>
          tools.charges
            .save({})
            .then(held.pass)
            .then(() => then(tools)),
        );
      const first = t.post('/run', { key });
      await held.reached;
      await t.sql(`SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                   WHERE datname = current_database() AND state = 'idle in transaction'`);
      await until(() => logs.length);
      expect(logs[0]).toContain('terminating connection due to administrator command');
      held.open();
      expect(await first).toMatchObject(unavailable);
      t.script.reset();
      expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 1]);
    },
  );

  test('while a duplicate waits: 409, never 5xx', async () => {
    const [held, key] = [gate(), newKey()];
    const other = await oneApp({
      database: t.database,
      typeorm: { url: proxy.url },
      route: { waitMs: 1500 },
    });
    const owner = await oneApp({ database: t.database });
    owner.script.handler = held.pass;
    const first = owner.post('/run', { key });
    await held.reached;
    const { answered } = await watchNextClaim(other);
    const duplicate = other.post('/run', { key });
    await answered;
    proxy.refuse();
    expect((await duplicate).status).toBe(409);
    held.open();
    await first;
  });
});

test('shutdown goes on only once the last answer has left', async () => {
  const [t, held] = [await oneApp(), gate()];
  let response;
  t.script.handler = ({ charges, request }) => {
    response = request.res;
    return held.pass().then(() => charges.save({}));
  };
  const answer = t.post('/run');
  await held.reached;
  held.open();
  await t.app.get(Engine).activity.idle();
  expect([response.writableEnded, (await answer).status]).toEqual([true, 201]);
});

test('shutdown lets running requests finish, turns new ones away, and leaves no transaction open', async () => {
  const [t, held, key] = [await oneApp(), gate(), newKey()];
  const other = await oneApp({ database: t.database });
  let callbackRan = false;
  t.script.handler = async ({ charges, idempotency, run }) => {
    if (run > 1) return;
    await charges.save({});
    await held.pass();
    await charges.save({});
    idempotency.afterCommit(() =>
      sleep(100)
        .then(() => charges.count())
        .then(() => (callbackRan = true)),
    );
  };
  // Its client hangs up, so the HTTP server alone would not wait for it.
  const hangUp = new AbortController();
  const first = t.post('/run', { key, signal: hangUp.signal }).catch(() => {});
  await held.reached;
  hangUp.abort();
  await first;
  const closed = t.close();
  await until(async () => (await t.post('/run')).status === 503);
  const keptAlive = await t.post('/run', { headers: { connection: 'keep-alive' } });
  expect(keptAlive.headers.connection).toBe('close');
  held.open();
  await closed;
  expect([callbackRan, await other.charges(), await other.openTransactions()]).toEqual([
    true,
    2,
    0,
  ]);
  expect((await other.post('/run', { key })).replayed).toBe(true);
});

test('a first call takes two round trips and one commit of the pool, and a replay takes none', async () => {
  const t = await oneApp({ typeorm: { poolSize: 1 } });
  const client = await t.dataSource.driver.master.connect();
  client.release();
  let counts;
  client.connection.on('readyForQuery', () => counts.roundTrips++);
  client.connection.on('commandComplete', ({ text }) => (counts.commits += text === 'COMMIT'));
  const measure = async (path, request) => {
    counts = { roundTrips: 0, commits: 0 };
    await t.post(path, request);
    await until(() => t.dataSource.driver.master.idleCount === 1);
    return { ...counts };
  };
  // Behind a pooler, BEGIN has a round trip of its own.
  const [key, roundTrips] = [newKey(), process.env.TEST_PGBOUNCER ? 3 : 2];
  expect(await measure('/plain')).toEqual({ roundTrips: 3, commits: 1 });
  // The first statement that names a table asks the catalog about it.
  await measure('/run');
  expect(await measure('/run', { key })).toEqual({ roundTrips, commits: 1 });
  expect(await measure('/run', { key })).toEqual({ roundTrips: 0, commits: 0 });
});
