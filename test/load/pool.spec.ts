import { UseGuards } from '@nestjs/common';
import { many, statuses, UNAVAILABLE } from '../faults/tools.js';
import { logs } from '../support/app.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, sleep, until } from '../support/waiting.js';

afterEach(closeApps);

const poolOf = (t) => t.dataSource.driver.master;

async function takeConnection(t) {
  const runner = t.dataSource.createQueryRunner();
  await runner.connect();
  return runner;
}

test('60 keys that wait before their first statement all overlap on a pool of 10', async () => {
  const [t, held] = [await oneApp({ typeorm: { poolSize: 10 } }), gate()];
  t.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
  const answers = many(60, () => t.post('/run'));
  await until(() => t.script.runs === 60);
  const inUse = poolOf(t).totalCount - poolOf(t).idleCount;
  held.open();
  expect([inUse, statuses(await answers)]).toEqual([0, Array(60).fill(201)]);
  expect(await t.charges()).toBe(60);
  await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
});

test('the lock connection stays in a transaction only while it holds a key, and keeps no snapshot', async () => {
  const [t, held] = [await oneApp(), gate()];
  const inTransaction = (condition) =>
    t.count(
      `pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%' ${condition}`,
    );
  t.script.handler = held.pass;
  const answer = t.post('/run');
  await held.reached;
  await until(() => inTransaction('AND backend_xmin IS NULL AND backend_xid IS NULL'));
  held.open();
  expect((await answer).status).toBe(201);
  await until(async () => (await inTransaction('')) === 0);
});

test('a replay and a refusal do not wait for the pool', async () => {
  const [t, key] = [await oneApp({ typeorm: { poolSize: 2 } }), newKey()];
  await t.post('/run', { key });
  const taken = await many(2, () => takeConnection(t));
  const replay = await t.post('/run', { key });
  const reuse = await t.post('/run', { key, body: { amount: 2 } });
  await many(2, (i) => taken[i].release());
  expect([replay.replayed, reuse.status]).toEqual([true, 422]);
});

test('a 10 MiB replay on a slow link does not hold up other keys', async () => {
  const route = { maxResponseBytes: 11 * 2 ** 20 };
  const [writer, key, large] = [await oneApp({ route }), newKey(), 'x'.repeat(10 * 2 ** 20)];
  writer.script.handler = () => large;
  await writer.post('/run', { key });
  writer.script.reset();
  await writer.post('/run', { key: 'tiny' });

  const proxy = await TcpProxy.start(writer.database.url);
  const t = await oneApp({ route, database: writer.database, typeorm: { url: proxy.url } });
  const stalled = proxy.stallAfter(2 ** 20);
  const replay = t.post('/run', { key });
  const resume = await stalled;
  const others = await Promise.all([t.post('/run'), t.post('/run', { key: 'tiny' })]);
  resume();
  expect(others).toMatchObject([{ status: 201 }, { replayed: true }]);
  expect((await replay).text === large).toBe(true);
  await t.close().then(() => proxy.stop());
});

describe('a pool of one', () => {
  test('finishes every request, with duplicates and undecorated routes among them', async () => {
    const t = await oneApp({ typeorm: { poolSize: 1 } });
    const answers = await many(60, (i) => t.post(i < 40 ? '/run' : '/plain', { key: `${i % 20}` }));
    expect([statuses(answers), await t.charges()]).toEqual([Array(60).fill(201), 40]);
  });

  test('that stays taken delays neither a request for good, nor a replay meanwhile', async () => {
    // Behind a pooler the request would borrow the lock connection, and the replay would wait.
    const [database, held, key] = [await createDatabase(), gate(), newKey()];
    const typeorm = { url: database.directUrl, poolSize: 1, synchronize: true };
    const t = await oneApp({ database, typeorm });
    await t.post('/run', { key });
    const taken = await takeConnection(t);
    t.script.handler = ({ charges }) => charges.save({}).then(held.pass);
    const answer = t.post('/run');
    await held.reached;
    const replay = await t.post('/run', { key });
    held.open();
    expect([replay.replayed, (await answer).status, await t.charges()]).toEqual([true, 201, 2]);
    await taken.release();
  });

  test("is a 503 under pg's connectionTimeoutMillis too", async () => {
    // After 500 ms the request would borrow the lock connection.
    const t = await oneApp({ typeorm: { poolSize: 1, connectTimeoutMS: 400 } });
    const [taken, key] = [await takeConnection(t), newKey()];
    const answer = await t.post('/run', { key });
    await taken.release();
    expect(answer).toMatchObject(UNAVAILABLE);
    expect(await t.post('/run', { key })).toMatchObject({ status: 201, replayed: false });
  });
});

describe('a guard that keeps a connected runner does not stall the pool', () => {
  test.each([
    ['writes on that runner', ({ request }) => request.runner.manager.save('Charge', {})],
    ['writes on a repository', ({ charges }) => charges.save({})],
    ['runs no statement', () => 'done'],
  ])('when the handler %s', async (_, handler) => {
    const guard = {
      async canActivate(context) {
        const request = context.switchToHttp().getRequest();
        request.runner = await takeConnection(t);
        request.res.once('close', () => request.runner.release());
        // Lets the other guards take the rest of the pool.
        return sleep(20, true);
      },
    };
    const config = { typeorm: { poolSize: 3 }, route: { timeoutMs: 10_000 } };
    const t = await oneApp({ ...config, decorators: [UseGuards(guard)] });
    t.script.handler = handler;
    expect(statuses(await many(12, () => t.post('/run')))).toEqual(Array(12).fill(201));
    expect(await t.records()).toBe(12);
  });
});

describe('nested run() calls', () => {
  async function importRows(count) {
    const t = await oneApp();
    t.script.handler = async ({ idempotency }) => {
      for (let row = 0; row < count; row++) {
        await idempotency.run({ consumer: 'import', key: `${row}` }, () => row);
      }
    };
    const answer = await t.post('/run');
    await until(async () => (await t.locks()) === 0);
    return [answer.status, await t.count("idempotency_keys WHERE key ~ '^[0-9]+$'")];
  }

  test('may number 1 000', async () => {
    expect(await importRows(1000)).toEqual([201, 1000]);
  });

  test('fail at the 1 001st, with an error that names the limit', async () => {
    expect(await importRows(1001)).toEqual([500, 0]);
    expect(logs.join()).toMatch(/1.?000 .*run\(\)/);
  });
});
