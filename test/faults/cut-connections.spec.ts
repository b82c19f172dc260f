import { fork } from 'node:child_process';
import { once } from 'node:events';
import { newKey, send } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, until } from '../support/waiting.js';
import { inOtherTransaction, kept, many, NOTHING, statuses, UNAVAILABLE } from './tools.js';

const t = useApp();
const children = [];
afterEach(async () => {
  for (const child of children.splice(0)) child.kill('SIGKILL');
  await closeApps();
  await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
});

const impatientInstance = () => oneApp({ database: t.database, route: { waitMs: 0 } });
const backendOf = async (dataSource) =>
  (await dataSource.query('SELECT pg_backend_pid() AS pid'))[0].pid;

async function lockHolders() {
  const rows = await t.sql(`SELECT DISTINCT pid FROM pg_locks JOIN pg_database d ON d.oid = database
                              WHERE locktype = 'advisory' AND datname = current_database()`);
  return rows.map(({ pid }) => pid);
}

async function terminate(pid) {
  await t.sql('SELECT pg_terminate_backend($1)', [pid]);
  await until(async () => !(await lockHolders()).includes(pid));
}

describe('when only the lock connection is cut', () => {
  test('running requests go on, and their keys stay their own', async () => {
    const [other, held] = [await impatientInstance(), gate()];
    const workers = [];
    t.script.handler = async ({ charges, dataSource, body }) => {
      if (body.writesFirst) workers.push(await charges.save({}).then(() => backendOf(dataSource)));
      await held.pass();
      if (!body.writesFirst) await charges.save({});
    };
    const requests = await many(6, (i) => ({ key: newKey(), body: { writesFirst: i < 3 } }));
    const answers = many(6, (i) => t.post('/run', requests[i]));
    await until(() => t.script.runs === 6 && workers.length === 3);
    const lockConnection = async () => (await lockHolders()).find((pid) => !workers.includes(pid));

    await terminate(await lockConnection());
    await until(lockConnection);
    // A new key is claimed after the old ones, so by its answer they are all held again.
    await t.idempotency.run({ consumer: 'job', key: newKey() }, () => {});
    const duplicates = await many(6, (i) => other.post('/run', requests[i]));
    held.open();
    expect(statuses(duplicates)).toEqual(Array(6).fill(409));
    expect([statuses(await answers), await t.charges()]).toEqual([Array(6).fill(201), 6]);
  });

  test.each([
    ['has finished', true],
    ['is still running', false],
  ])('a request whose key another instance took and %s commits nothing', async (_, hasFinished) => {
    const [first, second, key] = [gate(), gate(), newKey()];
    const proxy = await TcpProxy.start(t.database.url);
    const cutOff = await oneApp({ database: t.database, typeorm: { url: proxy.url } });
    cutOff.script.handler = ({ charges }) => first.pass().then(() => charges.save({ amount: 1 }));
    t.script.handler = ({ charges }) => second.pass().then(() => charges.save({ amount: 2 }));
    const loser = cutOff.post('/run', { key });
    await first.reached;

    proxy.refuse();
    const winner = t.post('/run', { key });
    await second.reached;
    if (hasFinished) await (second.open(), winner);
    proxy.accept();
    first.open();
    const lost = await loser;
    second.open();
    const won = await winner;
    await cutOff.close().then(() => proxy.stop());

    expect([lost, won]).toMatchObject([UNAVAILABLE, { status: 201 }]);
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 2 }]);
  });

  test('and the database stays away for a while, a waiting handler gets its key back', async () => {
    const [held, proxy] = [gate(), await TcpProxy.start(t.database.url)];
    const cutOff = await oneApp({ database: t.database, typeorm: { url: proxy.url } });
    cutOff.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
    const answer = cutOff.post('/run');
    await held.reached;
    proxy.refuse();
    await until(async () => (await t.locks()) === 0);
    expect(await cutOff.post('/run')).toMatchObject(UNAVAILABLE);
    proxy.accept();
    await until(async () => (await t.locks()) === 1).finally(held.open);
    expect([(await answer).status, await t.charges()]).toEqual([201, 1]);
    await cutOff.close().then(() => proxy.stop());
  });

  test('a request that was being claimed is answered, and its retry runs', async () => {
    const key = newKey();
    const release = await inOtherTransaction(t, 'LOCK idempotency_keys');
    const answer = t.post('/run', { key });
    await terminate(await until(async () => (await lockHolders())[0]));
    await release();
    expect([201, 503]).toContain((await answer).status);
    expect((await t.post('/run', { key })).status).toBe(201);
    expect([t.script.runs, await t.charges()]).toEqual([1, 1]);
  });
});

test('when only a work connection is cut, its request alone fails and its retry runs', async () => {
  const [held, key, workers] = [gate(), newKey(), []];
  t.script.handler = async ({ charges, dataSource }) => {
    await charges.save({});
    workers.push(await backendOf(dataSource));
    await held.pass();
    await charges.save({}).catch(() => {});
  };
  const victim = t.post('/run', { key });
  await until(() => workers.length === 1);
  const neighbour = t.post('/run');
  await until(() => workers.length === 2);
  await terminate(workers[0]);
  const duplicate = await (await impatientInstance()).post('/run', { key });
  held.open();

  expect(duplicate.status).toBe(409);
  expect([await victim, await neighbour]).toMatchObject([UNAVAILABLE, { status: 201 }]);
  expect(await kept(t)).toEqual({ charges: 2, records: 1 });
  expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 4]);
});

describe('a process that holds 40 keys, five of them with writes', () => {
  async function startHolder(route) {
    const config = JSON.stringify({ database: t.database, route });
    const child = fork('build/test/faults/holder.process.js', [config], { execArgv: [] });
    children.push(child);
    const [url] = await once(child, 'message');
    let stopped = 0;
    child.on('message', () => stopped++);
    const requests = await many(40, (i) => ({ key: newKey(), body: { writesFirst: i < 5 } }));
    const answers = many(40, (i) => send(`${url}/run`, requests[i]).catch(() => {}));
    await until(() => stopped === 40);
    return { child, answers, retryOn: (app) => many(40, (i) => app.post('/run', requests[i])) };
  }

  async function expectFreshRuns(retries) {
    const answers = (await retries).map(({ status, replayed }) => [status, replayed]);
    expect(answers).toEqual(Array(40).fill([201, false]));
  }

  // Its connections are idle, so this needs no client_connection_check_interval (Postgres 14).
  test('frees them all at kill -9, long before timeoutMs', async () => {
    const { child, retryOn } = await startHolder({ timeoutMs: 600_000 });
    child.kill('SIGKILL');
    expect(await kept(t)).toEqual(NOTHING);
    await expectFreshRuns(retryOn(t));
    expect(await t.charges()).toBe(40);
  });

  test('loses them when it is frozen past timeoutMs, and commits nothing when it wakes', async () => {
    const patient = await oneApp({ database: t.database, route: { waitMs: 30_000 } });
    const { child, answers, retryOn } = await startHolder({ timeoutMs: 4000 });
    child.kill('SIGSTOP');
    await expectFreshRuns(retryOn(patient));
    child.send('resume');
    child.kill('SIGCONT');
    expect([statuses(await answers), await t.charges()]).toEqual([Array(40).fill(503), 40]);
  });
});
