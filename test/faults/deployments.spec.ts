import { fork } from 'node:child_process';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { ForbiddenException } from '@nestjs/common';
import pg from 'pg';
import { endSession } from '../../libs/idempotency/src/postgres/locks/lock-statements.js';
import { LocalPostgres, queryOnce, temporaryFolder } from '../../libs/local-postgres/src/index.js';
import { newKey, send } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, sleep, until } from '../support/waiting.js';
import { inOtherTransaction, many, statuses, UNAVAILABLE } from './tools.js';

const cleanUps = [];
afterEach(async () => {
  await closeApps();
  for (const cleanUp of cleanUps.splice(0).reverse()) await cleanUp();
});

async function proxyTo(t) {
  const proxy = await TcpProxy.start(t.database.url);
  cleanUps.push(() => proxy.stop());
  return proxy;
}

const HERE = 'pg_stat_activity WHERE datname = current_database()';
const LOCK_TIMEOUT = '55P03';
const refuseOrStep = ({ body, idempotency }) => {
  if (body.refuses) throw new ForbiddenException();
  return body.steps ? idempotency.step('one', () => 1) : 'done';
};

test('a connection that is ended as it becomes ready does not end the process', async () => {
  const t = await oneApp();
  const proxy = await proxyTo(t);
  const config = JSON.stringify({ database: { ...t.database, url: proxy.url } });
  const child = fork('build/test/faults/holder.process.js', [config], { execArgv: [] });
  cleanUps.push(() => child.kill('SIGKILL'));
  const [url] = await once(child, 'message');
  const post = (key, path = '/run') => send(url + path, { key, body: {} });

  // The lock connection lives, and the request's own is new.
  const [first, stopped] = [post('a'), once(child, 'message')];
  await stopped;
  proxy.endAtStart();
  proxy.cutAllBut('idempotency locks');
  await sleep(100);
  child.send('resume');
  expect(await first).toMatchObject(UNAVAILABLE);

  // Then the lock connection is new, and so is that of an undecorated route.
  proxy.cutAll();
  expect(statuses([await post('b'), await post('c', '/plain')])).toEqual([503, 500]);
  proxy.accept();
  expect([(await post('a')).status, await t.charges()]).toEqual([201, 1]);
});

describe('a silent lock connection', () => {
  test('is replaced, and neither a new key nor a running one is left locked', async () => {
    const [other, held] = [await oneApp({ route: { waitMs: 0 } }), gate()];
    const proxy = await proxyTo(other);
    const route = { timeoutMs: 600_000 };
    const t = await oneApp({ route, database: other.database, typeorm: { url: proxy.url } });
    await t.post('/run', { key: 'old' });
    t.script.handler = ({ charges, run }) =>
      Promise.resolve(run === 2 && held.pass()).then(() => charges.save({}));
    const running = t.post('/run', { key: 'running' });
    await held.reached;
    const KEY_LOCKS = `pg_locks JOIN pg_stat_activity USING (pid)
      WHERE datname = current_database() AND locktype = 'advisory' AND mode = 'ShareLock'`;
    await until(async () => (await other.locks()) === 1);
    const [{ pid, objid }] = await other.sql(`SELECT pid, objid FROM ${KEY_LOCKS}`);

    proxy.silence('idempotency locks');
    try {
      const answers = await Promise.all([t.post('/run', { key: 'old' }), t.post('/run')]);
      expect(answers).toMatchObject([{ replayed: true }, { status: 201 }]);
      await until(() => other.count(`${KEY_LOCKS} AND objid = ${objid} AND pid <> ${pid}`));
      expect((await other.post('/run', { key: 'running' })).status).toBe(409);
    } finally {
      held.open();
    }
    expect([(await running).status, await t.charges()]).toEqual([201, 3]);
    await until(async () => (await other.locks()) === 0);
  }, 30_000);

  /** Postgres drops a session's temporary tables before it frees its locks. */
  async function slowToExit(t) {
    const session = new pg.Client(t.database.directUrl).on('error', () => {});
    await session.connect();
    cleanUps.push(() => session.end());
    for (let i = 0; i < 100; i++) await session.query(`CREATE TEMP TABLE slow_${i} (a text)`);
    await session.query('BEGIN; SELECT pg_advisory_lock(7)');
    const [sql, token] = endSession('7');
    const { rows } = await session.query(`SELECT pg_my_temp_schema()::regnamespace AS schema`);
    return { schema: rows[0].schema, end: () => t.sql(sql, [token]) };
  }

  test('is waited for while it exits, so that its keys are free', async () => {
    const t = await oneApp();
    const session = await slowToExit(t);
    // On a busy machine the exit may take longer than the wait.
    const hasWaited = await session.end().then(
      async () => (await t.sql('SELECT pg_try_advisory_xact_lock(7) AS won'))[0].won,
      ({ code }) => code === LOCK_TIMEOUT,
    );
    expect(hasWaited).toBe(true);
  });

  test('is given up if it cannot exit', async () => {
    const t = await oneApp();
    const session = await slowToExit(t);
    cleanUps.push(await inOtherTransaction(t, `LOCK ${session.schema}.slow_0`));
    await expect(session.end()).rejects.toMatchObject({ code: LOCK_TIMEOUT });
  });

  test('whose session is gone lets no small write through for a key that another has taken', async () => {
    const [other, first, second] = [await oneApp(), gate(), gate()];
    const proxy = await proxyTo(other);
    const t = await oneApp({ database: other.database, typeorm: { url: proxy.url } });
    t.script.handler = () => first.pass().then(() => Promise.reject(new ForbiddenException()));
    other.script.handler = ({ charges }) => second.pass().then(() => charges.save({}));
    const loser = t.post('/run', { key: 'k' });
    await first.reached;
    proxy.silence('idempotency locks');
    await other.sql(`SELECT pg_terminate_backend(pid) FROM ${HERE}
      AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')`);
    const winner = other.post('/run', { key: 'k' });
    await second.reached;
    first.open();
    const lost = await loser.finally(second.open);
    expect(statuses([lost, await winner])).toEqual([503, 201]);
  });

  test('is not suspected while the key table is locked', async () => {
    const [t, held] = [await oneApp(), gate()];
    const holders = () =>
      t.sql(`SELECT DISTINCT pid FROM pg_locks JOIN pg_stat_activity
        USING (pid) WHERE datname = current_database() AND locktype = 'advisory'`);
    t.script.handler = held.pass;
    const running = t.post('/run');
    await held.reached;
    const before = await holders();
    const release = await inOtherTransaction(t, 'LOCK idempotency_keys');
    expect(await t.post('/run').finally(release)).toMatchObject(UNAVAILABLE);
    expect(await holders()).toEqual(before);
    held.open();
    expect((await running).status).toBe(201);
  });
});

test('a stored refusal and a step that wait for CREATE INDEX hold up no replay', async () => {
  const t = await oneApp();
  t.script.handler = refuseOrStep;
  await t.post('/run', { key: 'old', body: {} });
  const release = await inOtherTransaction(t, 'CREATE INDEX ON idempotency_keys (status)');
  const writes = many(2, (i) => t.post('/run', { body: { refuses: i === 0, steps: true } }));
  await until(async () => (await t.count(`${HERE} AND wait_event_type = 'Lock'`)) === 2);
  const replay = await t.post('/run', { key: 'old', body: {} }).finally(release);
  expect([replay.replayed, statuses(await writes)]).toEqual([true, [403, 201]]);
});

test("a write that waits for one key's row holds up no other key's", async () => {
  const t = await oneApp();
  t.script.handler = refuseOrStep;
  const refuse = (key) => t.post('/run', { key, body: { refuses: true } });
  await refuse('blocked');
  const release = await t
    .sql(`UPDATE idempotency_keys SET expires_at = now()`)
    .then(() => inOtherTransaction(t, 'SELECT FROM idempotency_keys FOR UPDATE'));
  // They end together, and so share a commit.
  const held = gate();
  t.script.handler = (request) => held.pass().then(() => refuseOrStep(request));
  const [blocked, answers] = [refuse('blocked'), many(10, () => refuse(newKey()))];
  await until(() => t.script.runs === 12).then(held.open);
  const others = await answers.finally(release);
  expect(statuses([await blocked, ...others])).toEqual(Array(11).fill(403));
});

describe('on a server of its own', () => {
  let server, folder, admin;
  beforeAll(async () => {
    folder = await temporaryFolder();
    server = await LocalPostgres.start({
      dataDir: join(folder, 'data'),
      settings: { fsync: 'off' },
    });
    admin = (sql) => queryOnce(server.url, sql);
    await (await start({ synchronize: true })).close();
    await admin(`CREATE ROLE app LOGIN PASSWORD 'first';
        GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
        GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app`);
  });
  afterAll(() => server.stop().then(() => rm(folder, { recursive: true })));

  const start = (typeorm) =>
    oneApp({ database: { url: server.url, directUrl: server.url }, typeorm });
  const asApp = (password, extra) => {
    const [host, port] = ['127.0.0.1', server.port];
    return { url: undefined, host, port, database: 'postgres', username: 'app', password, extra };
  };
  const LOCKS = `${HERE} AND application_name = 'idempotency locks'`;

  test('a write that waits for a standby is not answered, and holds up no replay', async () => {
    const t = await start();
    const setStandby = (names) =>
      admin(`ALTER SYSTEM SET synchronous_standby_names = '${names}'`).then(() =>
        admin('SELECT pg_reload_conf()'),
      );
    t.script.handler = refuseOrStep;
    await t.post('/run', { key: 'old', body: {} });
    await setStandby('away');
    const writes = [];
    let isAnswered = false;
    // The server's processes take up the setting one by one.
    await until(async () => {
      isAnswered = false;
      const write = t.post('/run', { body: { refuses: true } });
      writes.push(write.finally(() => (isAnswered = true)));
      await until(() => isAnswered || t.count(`${HERE} AND wait_event = 'SyncRep'`));
      return !isAnswered;
    });
    const replay = await t.post('/run', { key: 'old', body: {} });
    expect([replay.replayed, isAnswered]).toEqual([true, false]);
    await setStandby('');
    expect((await writes.at(-1)).status).toBe(403);
  });

  test('the lock connection stays open when idle, and serves when no other is let in', async () => {
    const t = await start(asApp('first', { idleTimeoutMillis: 20 }));
    await t.post('/run', { key: 'idle' });
    await until(() => t.dataSource.driver.master.totalCount === 0);
    await sleep(100);
    await admin('ALTER ROLE app CONNECTION LIMIT 0');
    cleanUps.push(() => admin('ALTER ROLE app CONNECTION LIMIT -1'));
    expect((await t.post('/run', { key: 'idle' })).replayed).toBe(true);
  });

  test('a small write takes a pooled connection when the spare is not let in', async () => {
    const t = await start(asApp('first'));
    t.script.handler = refuseOrStep;
    await until(() => t.count(LOCKS));
    await admin('ALTER ROLE app CONNECTION LIMIT 0');
    cleanUps.push(() => admin('ALTER ROLE app CONNECTION LIMIT -1'));
    expect((await t.post('/run', { body: { refuses: true } })).status).toBe(403);
  });

  test('a request waits for a busy pool when the spare is not let in', async () => {
    const t = await start(asApp('first', { max: 1 }));
    await until(() => t.count(LOCKS));
    const pool = t.dataSource.driver.master;
    const taken = await pool.connect();
    await admin('ALTER ROLE app CONNECTION LIMIT 0');
    cleanUps.push(() => admin('ALTER ROLE app CONNECTION LIMIT -1'));
    // Each try to connect asks for the password.
    let tries = 0;
    pool.options.password = () => (tries++, 'first');
    let answer;
    const answered = t.post('/run').then((response) => (answer = response));
    await until(() => answer || tries > 1);
    taken.release();
    expect((await answered).status).toBe(201);
  });

  test.each([
    ["its pool's options", (source) => (source.driver.master.options.password = 'second')],
    [
      'a data source that is initialized again',
      (source) =>
        source.destroy().then(() => source.setOptions({ password: 'second' }).initialize()),
    ],
  ])('the lock connection comes back by itself, with a new password from %s', async (_, change) => {
    const t = await start(asApp('first'));
    await t.post('/run');
    await admin(`ALTER ROLE app PASSWORD 'second'`);
    cleanUps.push(() => admin(`ALTER ROLE app PASSWORD 'first'`));
    await change(t.dataSource);
    const [{ pid }] = await admin(`SELECT pid, pg_terminate_backend(pid) FROM ${LOCKS}`);
    await until(() => t.count(`${LOCKS} AND pid <> ${pid}`));
    expect((await t.post('/run')).status).toBe(201);
  });
});
