import { ConflictException, HttpException } from '@nestjs/common';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { trigger } from '../support/trigger.js';
import { until } from '../support/waiting.js';
import { inOtherTransaction, kept, NOTHING, raise, UNAVAILABLE } from './tools.js';

const t = useApp();
const mend = () => t.sql('DROP FUNCTION IF EXISTS on_insert CASCADE');
afterEach(async () => {
  await until(async () => (await t.locks()) === 0);
  await Promise.all([mend(), closeApps()]);
});

const failInserts = (table, code, when) => t.sql(trigger(table, raise(code), when));
const fail = (manager, code) => manager.query(`DO $$ BEGIN ${raise(code)}; END $$`);

/** The first try leaves nothing behind, and the same key succeeds once `repair` has run. */
async function expectToPass(app, repair) {
  const key = newKey();
  try {
    expect(await app.post('/run', { key })).toMatchObject(UNAVAILABLE);
  } finally {
    await repair();
  }
  expect(await kept(app)).toEqual(NOTHING);
  expect(await app.post('/run', { key })).toMatchObject({ status: 201, replayed: false });
}

async function expectStored(status) {
  const key = newKey();
  expect((await t.post('/run', { key })).status).toBe(status);
  expect(await t.post('/run', { key })).toMatchObject({ status, replayed: true });
  expect([t.script.runs, await t.charges()]).toEqual([1, 0]);
}

describe('a lock that is not free', () => {
  test.each([
    ['lock_timeout', 'SET LOCAL lock_timeout = 20', ''],
    ['statement_timeout', 'SET LOCAL statement_timeout = 200', ''],
    ['NOWAIT', 'SELECT 1', 'NOWAIT'],
  ])('on a business row is a 503 under %s', async (_, setUp, clause) => {
    await t.sql('CREATE TABLE IF NOT EXISTS accounts AS SELECT 1 AS id');
    const release = await inOtherTransaction(t, 'SELECT FROM accounts FOR UPDATE');
    t.script.handler = async ({ charges, dataSource }) => {
      await charges.save({});
      await dataSource.query(setUp);
      await dataSource.query(`SELECT FROM accounts FOR UPDATE ${clause}`);
    };
    await expectToPass(t, release);
  });

  describe.each(['lock_timeout', 'statement_timeout'])('on the key table, under %s', (setting) => {
    test.each([
      ['the lookup', 'ACCESS EXCLUSIVE', 1],
      ['the record', 'SHARE', 2],
    ])('is a 503 when it stops %s', async (_, mode, runs) => {
      // A start-up parameter, which a pooler would refuse.
      const typeorm = { url: t.database.directUrl, extra: { [setting]: 250 } };
      const own = await oneApp({ database: t.database, typeorm });
      const release = await inOtherTransaction(t, `LOCK idempotency_keys IN ${mode} MODE`);
      await expectToPass(own, release);
      expect(own.script.runs).toBe(runs);
    });
  });
});

describe.each([
  ['no space', '53100'],
  ['no memory', '53200'],
  ['no connections', '53300'],
  ['a read-only server', '25006'],
  ['a failing disk', '58030'],
])('%s is a 503 and is not stored', (_, code) => {
  test.each([
    ['in the handler', 'charges', ''],
    ['at the record', 'idempotency_keys', ''],
    ['at the commit', 'charges', 'INITIALLY DEFERRED'],
  ])('%s', async (_, table, when) => {
    await failInserts(table, code, when);
    await expectToPass(t, mend);
  });
});

describe('a passing fault that the handler catches', () => {
  const catching = (code, then) => {
    t.script.handler = ({ charges, dataSource, run }) =>
      run > 1 ? charges.save({}) : dataSource.transaction((m) => fail(m, code)).catch(then);
  };

  test('is stored when the app makes its own 4xx of it', async () => {
    catching('55P03', (cause) => Promise.reject(new ConflictException('Busy', { cause })));
    await expectStored(409);
  });

  test.each([
    ['with a cause', (cause) => new Error('The transfer failed', { cause })],
    ['as a 500 of its own', () => new HttpException('The transfer failed', 500)],
  ])('is not stored when the app wraps it %s', async (_, wrap) => {
    catching('55P03', (error) => Promise.reject(wrap(error)));
    const key = newKey();
    expect((await t.post('/run', { key })).status).toBeGreaterThanOrEqual(500);
    expect(await t.post('/run', { key })).toMatchObject({ status: 201, replayed: false });
  });

  test('and retries does not turn a later, plain throw into a 503', async () => {
    t.script.handler = async ({ charges, dataSource }) => {
      await dataSource
        .transaction((manager) => fail(manager, '40P01'))
        .catch(() => dataSource.transaction(() => charges.save({})));
      throw new Error('A bug');
    };
    await expectStored(500);
  });

  test('and retries lets the request commit', async () => {
    t.script.handler = ({ charges, dataSource }) =>
      dataSource.transaction((manager) => fail(manager, '55P03')).catch(() => charges.save({}));
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([201, 1]);
  });
});

describe('what can never succeed is never a 503', () => {
  test.each([
    ['a syntax error', ['SELEC 1']],
    ['a missing table', ['SELECT FROM missing']],
    ['a statement that was never prepared', ['EXECUTE missing']],
    ['a NUL in a parameter', ['SELECT $1::text', ['\0']]],
    ['too few parameters, which Postgres calls a protocol violation', ['SELECT $1, $2', ['a']]],
    ['a parameter that the driver cannot send', ['SELECT $1::json', [{ amount: 1n }]]],
    ['a value past a limit of the server', ["SELECT repeat('x', 2000000000)"]],
    ['a statement that cannot run in a transaction', ['VACUUM charges']],
  ])('%s is a stored 500', async (_, query) => {
    t.script.handler = async ({ charges, dataSource }) => {
      await charges.save({});
      await dataSource.query(...query);
    };
    await expectStored(500);
  });

  test('a write in a transaction that the handler made read-only is a 500', async () => {
    t.script.handler = async ({ charges, dataSource }) => {
      await dataSource.query('SET TRANSACTION READ ONLY');
      await charges.save({});
    };
    expect((await t.post('/run')).status).toBe(500);
  });

  test.each([
    ['the record', 'idempotency_keys', '23514', ''],
    ['the commit', 'charges', '23514', 'INITIALLY DEFERRED'],
  ])('a refusal of %s is a 500', async (_, table, code, when) => {
    await failInserts(table, code, when);
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([500, 0]);
  });

  test.each([
    ['has no prototype', Object.create(null)],
    ['is JSON that shadows toString', { toString: 1 }],
    [
      'has such JSON in its members',
      { message: { toString: 1 }, severity: 1, code: { toString: 1 } },
    ],
  ])('an error whose cause %s is an ordinary 500', async (_, cause) => {
    t.script.handler = () => Promise.reject(new Error('No', { cause }));
    await expectStored(500);
  });

  test("another service's error is not taken for the database's by its code", async () => {
    t.script.handler = () => Promise.reject(Object.assign(new Error('No'), { code: '53100' }));
    await expectStored(500);
  });
});

describe('after deriveKey()', () => {
  const chargeThen = (app, error) => {
    const charged = [];
    app.script.handler = async ({ charges, idempotency, run }) => {
      charged.push(idempotency.deriveKey('charge'));
      await charges.save({});
      if (run === 1) throw error;
    };
    return charged;
  };

  test.each([
    [500, new Error('The second service is down')],
    [502, new HttpException('The second service is down', 502)],
  ])('a %i is not stored, so the same key finishes with the same charge', async (status, error) => {
    const [charged, key] = [chargeThen(t, error), newKey()];
    expect([(await t.post('/run', { key })).status, await kept(t)]).toEqual([status, NOTHING]);
    expect([(await t.post('/run', { key })).status, await t.charges()]).toEqual([201, 1]);
    expect(charged).toEqual([charged[0], charged[0]]);
  });

  test('a 4xx is stored', async () => {
    chargeThen(t, new HttpException('Declined', 402));
    await expectStored(402);
  });

  test("the app's storeIf still decides", async () => {
    const [own, key] = [await oneApp({ route: { storeIf: () => true } }), newKey()];
    chargeThen(own, new Error('The second service is down'));
    await own.post('/run', { key });
    expect(await own.post('/run', { key })).toMatchObject({ status: 500, replayed: true });
  });
});
