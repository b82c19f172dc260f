import { randomBytes } from 'node:crypto';
import { trace } from '@opentelemetry/api';
import { PgInstrumentation } from '@opentelemetry/instrumentation-pg';
import pg from 'pg';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';
import {
  expectEveryOutcome,
  inOtherTransaction,
  kept,
  NOTHING,
  payOrDecline,
  UNAVAILABLE,
} from './tools.js';

afterEach(closeApps);

async function appOn(database, config) {
  return oneApp({ ...config, database, typeorm: { synchronize: true, ...config?.typeorm } });
}

describe.each([{}, { pipeline: true }])("pg's query_timeout, with %j", (mode) => {
  const start = () => oneApp({ typeorm: { extra: { ...mode, query_timeout: 1200 } } });

  test.each([
    ['a caught transaction', (dataSource, transfer) => dataSource.transaction(transfer)],
    ['caught plain statements', (dataSource, transfer) => transfer(dataSource)],
  ])('between debit and credit in %s rolls the request back', async (_, around) => {
    const [t, key] = [await start(), newKey()];
    const release = await inOtherTransaction(t, 'SELECT pg_advisory_xact_lock(1)');
    const transfer = async (manager) => {
      await manager.query('INSERT INTO charges (amount) VALUES (-5)');
      await manager.query('SELECT pg_advisory_xact_lock(1)');
      await manager.query('INSERT INTO charges (amount) VALUES (5)');
    };
    // The server finishes the abandoned statement without an error, and could then commit.
    t.script.handler = ({ dataSource }) => around(dataSource, transfer).catch(release);
    expect(await t.post('/run', { key })).toMatchObject(UNAVAILABLE);
    expect(await kept(t)).toEqual(NOTHING);

    expect((await t.post('/run', { key })).status).toBe(201);
    expect(await t.sql('SELECT count(*)::int, sum(amount)::int FROM charges')).toEqual([
      { count: 2, sum: 0 },
    ]);
  });

  test('on the lookup is a 503 that leaves no key locked', async () => {
    const [t, key] = [await start(), newKey()];
    const release = await inOtherTransaction(t, 'LOCK idempotency_keys');
    const answer = await t.post('/run', { key });
    await release();
    expect(answer).toMatchObject(UNAVAILABLE);
    await until(async () => (await t.locks()) === 0);
    expect([(await t.post('/run', { key })).status, t.script.runs]).toEqual([201, 1]);
  });
});

test("every outcome is the same in pg's pipeline mode", async () => {
  const t = await oneApp({ typeorm: { extra: { pipeline: true } } });
  t.script.handler = payOrDecline;
  await expectEveryOutcome(t);
});

test("every outcome is the same under OpenTelemetry's SQL comments", async () => {
  const context = { traceId: 'a'.repeat(32), spanId: 'b'.repeat(16), traceFlags: 1 };
  const otel = new PgInstrumentation({ enabled: false, addSqlCommenterCommentToQueries: true });
  otel.setTracerProvider({
    getTracer: () => ({ startSpan: () => trace.wrapSpanContext(context) }),
  });
  // Its hook on require() does not see Jest's modules.
  const [definition] = otel.getModuleDefinitions();
  definition.patch(pg);
  try {
    const t = await oneApp();
    t.script.handler = payOrDecline;
    await expectEveryOutcome(t);
    const [{ current_query }] = await t.dataSource.query('SELECT current_query()');
    expect(current_query).toContain(`traceparent='00-${context.traceId}`);
  } finally {
    definition.unpatch(pg);
  }
});

describe("the database's own idle_in_transaction_session_timeout", () => {
  async function startWithTimeout(ms) {
    const database = await createDatabase();
    const name = new URL(database.url).pathname.slice(1);
    await (await appOn(database)).close();
    await queryOnce(
      database.directUrl,
      `ALTER DATABASE ${name} SET idle_in_transaction_session_timeout = ${ms}`,
    );
    // A pooler's open connections would not have the setting.
    return oneApp({ database, typeorm: { url: database.directUrl } });
  }

  test('still ends a transaction that waits for longer', async () => {
    const [t, held] = [await startWithTimeout(800), gate()];
    let setting;
    t.script.handler = async ({ charges, dataSource }) => {
      [setting] = await dataSource.query('SHOW idle_in_transaction_session_timeout');
      await charges.save({});
      await held.pass();
    };
    const answer = t.post('/run');
    await held.reached;
    await until(async () => (await t.openTransactions()) === 0);
    held.open();
    expect(setting).toEqual({ idle_in_transaction_session_timeout: '800ms' });
    expect([await answer, await kept(t)]).toMatchObject([UNAVAILABLE, NOTHING]);
  });

  test('does not take the key from a handler that waits before its first statement', async () => {
    const [t, held, key] = [await startWithTimeout(1000), gate(), newKey()];
    const other = await oneApp({ database: t.database, route: { waitMs: 0 } });
    t.script.handler = held.pass;
    const answer = t.post('/run', { key });
    await held.reached;
    const holders = () =>
      t.sql(`SELECT DISTINCT pid FROM pg_locks JOIN pg_stat_activity USING (pid)
               WHERE locktype = 'advisory' AND datname = current_database()`);
    const before = await holders();
    const after = await sleep(1500).then(holders);
    const duplicate = await other.post('/run', { key });
    held.open();
    expect([after, duplicate.status]).toEqual([before, 409]);
    expect((await answer).status).toBe(201);
  });
});

describe('under a SET LOCAL ROLE with no rights on the key table', () => {
  let t, role;
  beforeEach(async () => {
    [t, role] = [await oneApp(), `tenant_${randomBytes(6).toString('hex')}`];
    await t.sql(`CREATE ROLE ${role}; GRANT ALL ON charges, charges_id_seq TO ${role}`);
  });
  const whoAmI = async () => (await t.dataSource.query('SELECT current_user'))[0].current_user;

  test('a nested run() is stored, and its work and what follows keep the role', async () => {
    t.script.handler = async ({ charges, dataSource, idempotency }) => {
      await dataSource.query(`SET LOCAL ROLE ${role}`);
      const work = () => charges.save({}).then(whoAmI);
      return [await idempotency.run({ consumer: 'job', key: 'one' }, work), await whoAmI()];
    };
    expect((await t.post('/run')).json).toEqual([{ result: role, replayed: false }, role]);
    expect((await t.post('/run')).json).toEqual([{ result: role, replayed: true }, role]);
    expect(await kept(t)).toEqual({ charges: 1, records: 3 });
  });

  test('a run() whose work sets the role is stored', async () => {
    const work = () => t.dataSource.query(`SET LOCAL ROLE ${role}`).then(whoAmI);
    const run = () => t.idempotency.run({ consumer: 'job', key: 'one' }, work);
    expect(await run()).toEqual({ result: role, replayed: false });
    expect(await run()).toEqual({ result: role, replayed: true });
  });
});

describe('on a LATIN1 database', () => {
  let t;
  beforeEach(async () => {
    t = await appOn(await createDatabase("ENCODING 'LATIN1' TEMPLATE template0"));
  });
  const run = (address) => t.idempotency.run(address, () => '支払い済み');

  test.each([
    ['client', (id) => ({ clientId: id, key: 'one' })],
    ['key', (id) => ({ consumer: 'job', key: id })],
  ])('a non-Latin %s fails neither as a 503 nor its neighbours', async (_, addressOf) => {
    const ids = ['before', 'café', '顧客', 'after'];
    const settled = await Promise.allSettled(ids.map((id) => run(addressOf(id))));
    const [{ reason }] = settled.splice(2, 1);
    expect(settled.map(({ value }) => value?.result)).toEqual(Array(3).fill('支払い済み'));
    expect(reason).toMatchObject({
      code: 'idempotency_key_invalid',
      message: expect.stringMatching(/encoding/),
    });
    expect(await run(addressOf('café'))).toEqual({ result: '支払い済み', replayed: true });
    await until(async () => (await t.locks()) === 0);
  });
});
