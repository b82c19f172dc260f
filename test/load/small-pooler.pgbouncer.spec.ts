import { execFileSync } from 'node:child_process';
import { ForbiddenException } from '@nestjs/common';
import { many, statuses } from '../faults/tools.js';
import { newKey } from '../support/http-client.js';
import { startPgBouncer } from '../support/pgbouncer.js';
import { closeApps, oneApp } from '../support/suite.js';
import { trigger } from '../support/trigger.js';
import { gate, sleep, until } from '../support/waiting.js';

let pooler;
afterEach(() => closeApps().then(() => pooler.stop()));

/** Instances that share a PgBouncer with `serverConnections`, and one that goes around it. */
async function startFleet(instances, serverConnections) {
  const direct = await oneApp({ route: { waitMs: 0 } });
  const { port, pathname } = new URL(direct.database.directUrl);
  pooler = await startPgBouncer(Number(port), serverConnections);
  const database = { ...direct.database, url: new URL(pathname, pooler.url).href };
  const route = { timeoutMs: 20_000, waitMs: 20_000, required: false };
  return { direct, fleet: await many(instances, () => oneApp({ database, route })) };
}

test.each([
  [1, 1],
  [2, 2],
  [4, 2],
])('%i busy instances on %i server connections finish every request', async (instances, size) => {
  const { direct, fleet } = await startFleet(instances, size);
  for (const { script } of fleet) {
    script.handler = async ({ charges }) => {
      await sleep(50);
      await charges.save({});
      await sleep(2);
      await charges.save({});
    };
  }
  // Each key goes to two instances, where there are two.
  const send = (i) => fleet[i % instances].post('/run', { key: `${i >> 1}` });
  expect(statuses(await many(40, send))).toEqual(Array(40).fill(201));
  expect(await direct.charges()).toBe(40);
  await until(async () => (await direct.locks()) + (await direct.openTransactions()) === 0);
});

test('a request that commits or fails on the only server connection leaves other keys locked', async () => {
  const { direct, fleet } = await startFleet(1, 1);
  const [[t], held, key] = [fleet, gate(), newKey()];
  t.script.handler = async ({ charges, run }) => {
    if (run === 1) await held.pass();
    await charges.save({});
    if (run === 3) throw new Error('Declined');
  };
  const waiting = t.post('/run', { key });
  await held.reached;
  const others = [await t.post('/run'), await t.post('/run')];
  const duplicate = await direct.post('/run', { key });
  held.open();
  expect(statuses([...others, duplicate, await waiting])).toEqual([201, 500, 409, 201]);
  expect(await direct.charges()).toBe(2);
});

test('a record that is refused only at its commit leaves no lock on a server connection', async () => {
  const { direct, fleet } = await startFleet(1, 2);
  const [[t], key] = [fleet, newKey()];
  await direct.sql(trigger('idempotency_keys', `RAISE 'No'`, 'INITIALLY DEFERRED'));
  t.script.handler = () => 'done';
  expect((await t.post('/run', { key })).status).toBe(500);
  await direct.sql('DROP FUNCTION on_insert CASCADE');
  expect((await direct.post('/run', { key })).status).toBe(201);
});

test('a commit that fails on the lock connection leaves no lock on the server connection', async () => {
  const { direct, fleet } = await startFleet(1, 1);
  const [[t], key] = [fleet, newKey()];
  // No check can bring this failure forward: the cursor is read at the commit.
  t.script.handler = async ({ charges }) => {
    await charges.save({});
    await charges.query('SELECT fail_at_commit()');
  };
  await direct.sql(`CREATE FUNCTION fail_at_commit() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE 'DECLARE c CURSOR WITH HOLD FOR SELECT 1 / (random() * 0)::int'; END $$`);
  // PgBouncer gives a free server connection to this waiting client at once.
  const answer = t.post('/run', { key });
  await until(() => t.script.runs === 1);
  const neighbour = t.dataSource.query(
    `SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()`,
  );
  expect((await answer).status).toBeGreaterThanOrEqual(500);
  expect(await neighbour).toEqual([]);
  await until(async () => (await direct.locks()) === 0, 5000);
  expect((await direct.post('/run', { key })).status).toBe(201);
  expect(await direct.charges()).toBe(1);
});

test.each([1, 3])('an answer leaves nothing held on %i server connections', async (size) => {
  const { direct, fleet } = await startFleet(1, size);
  const [[t], held] = [fleet, []];
  // The process is frozen while another looks, as on Lambda.
  const look = `new (require('pg').Pool)({ connectionString: process.argv[1], allowExitOnIdle: true }).query(
    \`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND
      (state LIKE 'idle in%' OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory'))\`,
  ).then(({ rows }) => console.log(rows[0].count))`;
  t.app.getHttpServer().on('request', (_, response) =>
    response.once('finish', () => {
      held.push(Number(execFileSync(process.execPath, ['-e', look, direct.database.directUrl])));
    }),
  );
  t.script.handler = ({ charges, body }) => {
    if (body.refuses) throw new ForbiddenException();
    return charges.save({});
  };
  const answers = [];
  for (const [key, refuses] of [['a'], ['a'], ['a', true], ['b', true], [null]]) {
    answers.push(await t.post('/run', { key, body: { refuses } }));
  }
  expect(statuses(answers)).toEqual([201, 201, 422, 403, 201]);
  expect(held).toEqual([0, 0, 0, 0, 0]);
});

test('a request leaves none of its modes on the server connection that it shared', async () => {
  const { direct, fleet } = await startFleet(1, 1);
  const [[t], held] = [fleet, gate()];
  t.script.handler = async ({ charges, dataSource, run }) => {
    if (run === 1) return held.pass();
    return run === 2 ? dataSource.query('SET TRANSACTION READ ONLY') : charges.save({});
  };
  const waiting = t.post('/run');
  await held.reached;
  await t.post('/run', { key: null });
  const writer = await t.post('/run');
  held.open();
  expect([statuses([writer, await waiting]), await direct.charges()]).toEqual([[201, 201], 1]);
});

test('an instance that is never idle lets another have the only server connection', async () => {
  const { fleet } = await startFleet(2, 1);
  const [busy, quiet] = fleet;
  busy.script.handler = ({ charges }) => sleep(30).then(() => charges.save({}));
  let isServed = false;
  const load = many(4, async (i) => {
    await sleep(i * 10);
    while (!isServed) expect((await busy.post('/run')).status).toBe(201);
  });
  await until(() => busy.script.runs >= 4);
  const answer = await quiet.post('/run');
  isServed = true;
  await load;
  expect(answer.status).toBe(201);
});
