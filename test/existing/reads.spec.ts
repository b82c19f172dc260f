import { Mutex } from 'async-mutex';
import { logs } from '../support/app.js';
import { handMade } from '../support/hand-made.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';
import { causeOf, fail, swallow, useBothWays } from './both-ways.js';
import { countOf, times, traffic } from './traffic.js';

const { t, same, decorated } = useBothWays();
afterEach(closeApps);
// A pooler would hand a session's state to its next client.
const direct = process.env.TEST_PGBOUNCER ? test.skip : test;

beforeAll(() =>
  t.sql(`
    CREATE VIEW rich AS SELECT * FROM accounts;
    CREATE VIEW locked AS SELECT * FROM accounts FOR UPDATE;
    CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT sum(balance) FROM accounts';
    CREATE FUNCTION add_charge() RETURNS int LANGUAGE sql AS
      'INSERT INTO charges DEFAULT VALUES RETURNING 1';
    CREATE FUNCTION bump(int, int) RETURNS int LANGUAGE sql AS 'SELECT add_charge()';
    CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = bump);
    CREATE FUNCTION subject() RETURNS text LANGUAGE sql AS $$ SELECT 'Reset token' || 'Set ' $$;
    CREATE FUNCTION dynamic_subject() RETURNS text LANGUAGE plpgsql AS
      $$ BEGIN EXECUTE 'SELECT 1'; RETURN 'Reset token; listen carefully'; END $$;
    CREATE TABLE seats (id int PRIMARY KEY, buyer text)`),
);

describe('before the first write', () => {
  const inUse = () => t.dataSource.driver.master.totalCount - t.dataSource.driver.master.idleCount;

  test.each([
    ['SELECT * FROM accounts', 0],
    [`WITH a AS (SELECT split_part(id, ' ', 1) FROM accounts) SELECT count(*), now() FROM a`, 0],
    ['SELECT 1 / 0', 0],
    ['SELECT * FROM accounts FOR SHARE', 1],
    ['SELECT * FROM locked', 1],
    ['SELECT total()', 1],
    [`SET LOCAL app.tenant = 'a'`, 1],
    ['DELETE FROM charges', 1],
  ])('after %s the request holds %d connections', async (sql, count) => {
    const { result } = await decorated(({ dataSource }) =>
      dataSource.query(sql).catch(swallow).then(inUse),
    );
    expect(result).toBe(count);
  });

  test('a read at a stricter level, or in an inner transaction, keeps its connection', async () => {
    const own = await oneApp({ route: { isolationLevel: 'REPEATABLE READ' } });
    own.script.handler = async ({ charges }) => {
      const before = await charges.count();
      await own.sql('INSERT INTO charges DEFAULT VALUES');
      return [before, await charges.count()];
    };
    expect((await own.post('/run')).json).toEqual([0, 0]);
    const inner = await decorated(({ dataSource }) =>
      dataSource.transaction((manager) => manager.count('accounts').then(inUse)),
    );
    expect(inner.result).toBe(1);
  });

  test("a write that looks like a read still shares the request's fate", async () => {
    const write = ({ dataSource }) => dataSource.query('SELECT 1 ### 1');
    expect((await decorated((tools) => write(tools).then(fail))).charges).toEqual([]);
    expect((await same(write)).charges).toHaveLength(1);
  });

  test('ten requests that read and then queue for a step all get through a pool of three', async () => {
    const [own, mutex] = [
      await oneApp({ typeorm: { poolSize: 3 }, route: { timeoutMs: 20_000 } }),
      new Mutex(),
    ];
    let reads = 0;
    own.script.handler = async ({ charges, idempotency }) => {
      await charges.findOneBy({ id: 1 });
      reads++;
      await until(() => reads === 10);
      await mutex.runExclusive(() => idempotency.step('debit', () => charges.save({})));
    };
    expect(countOf(await traffic(own, '/run', 10, times(10, swallow)), 201)).toBe(10);
  });
});

describe('the savepoint budget', () => {
  test.each([
    ['WITH a AS (SELECT * FROM accounts) SELECT * FROM a'],
    [`SELECT split_part(id, ' ', 1) FROM accounts`],
    ['SELECT * FROM rich'],
    ['SELECT total()'],
    ['SELECT random(); VALUES (1)'],
    ['FETCH 1 FROM rows'],
  ])('is not used by %s', async (sql) => {
    const { result } = await decorated(async ({ dataSource, charges }) => {
      await charges.insert({ reference: 'taken' });
      await dataSource.query('DECLARE rows CURSOR FOR SELECT * FROM accounts');
      for (let i = 0; i < 70; i++) await dataSource.query(sql);
      return charges.insert({ reference: 'taken' }).catch(causeOf);
    });
    expect(result).toBe('23505');
  });

  test('is used by a function that writes, so that no more than 64 savepoints have written', async () => {
    await decorated(async ({ dataSource }) => {
      for (let i = 0; i < 100; i++) await dataSource.query('SELECT add_charge()');
    });
    const writers = await t.count('(SELECT DISTINCT xmin::text FROM charges) AS writers');
    expect([await t.charges(), writers <= 64]).toEqual([100, true]);
  });
});

test.each([
  ['plain', (text) => `'${text}'`],
  ['escaped', (text) => `E'${text.replaceAll('x', '\\x41')}'`],
  ['dollar-quoted', (text) => `$a$${text}$a$`],
])('a %s literal of 12 MB is only text', async (_, quote) => {
  const text = 'x; COMMIT '.repeat(1_200_000);
  const { result } = await same(({ dataSource }) =>
    dataSource.query(`SELECT length(${quote(text)})`),
  );
  expect(result).toEqual([{ length: 12_000_000 }]);
});

describe('a connection is closed only for session state that it has', () => {
  direct.each([
    ['SELECT subject()', false],
    ['SELECT dynamic_subject()', false],
    [`SET LOCAL app.a = '1'`, false],
    [`SET app.a = '1'; RESET app.a`, false],
    ['SELECT pg_advisory_lock(1), pg_advisory_unlock(1)', false],
    [`SET app.a = '1'`, true],
    [`SET LOCAL app.a = '1'; SET app.a = '1'`, true],
    [`SELECT set_config('app.' || 'a', '1', false)`, true],
    ['SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY', true],
    ['SELECT pg_advisory_lock(1)', true],
    ['LISTEN news', true],
    ['PREPARE mine AS SELECT 1', true],
    ['CREATE TEMP TABLE mine (n int)', true],
    ['DECLARE mine CURSOR WITH HOLD FOR SELECT 1', true],
  ])('after %s: %s', async (sql, isClosed) => {
    const pool = t.dataSource.driver.master;
    const before = () => pool.totalCount;
    const { status, result } = await decorated(({ dataSource }) =>
      dataSource.query(sql).then(before),
    );
    await until(() => pool.idleCount === pool.totalCount);
    expect([status, pool.totalCount < result]).toEqual([201, isClosed]);
  });
});

describe('beside a hand-made transaction', () => {
  const NEIGHBOURS = {
    'an audit row': ({ charges }) => charges.save({}),
    'a function': ({ dataSource }) => dataSource.query('SELECT add_charge()'),
  };

  describe.each(Object.entries(NEIGHBOURS))('that takes a seat, %s', (_, neighbour) => {
    test.each(['/plain', '/run'])('locks no other seat on %s', async (path) => {
      await t.sql('TRUNCATE seats; INSERT INTO seats SELECT generate_series(1, 4)');
      const own = times(4, gate);
      t.script.handler = (tools) =>
        handMade(tools.dataSource, async (runner) => {
          const [seat] = await runner.query(
            'SELECT id FROM seats WHERE buyer IS NULL ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED',
          );
          await runner.query(`UPDATE seats SET buyer = 'sold' WHERE id = $1`, [seat?.id]);
          await neighbour(tools);
          await own[tools.run - 1].pass();
          return seat;
        });
      const answers = [];
      for (const { reached } of own)
        await Promise.race([reached, (answers[answers.length] = t.post(path))]);
      for (const { open } of own) open();
      expect((await Promise.all(answers)).map(({ text }) => text)).toEqual(
        times(4, (at) => `{"id":${at + 1}}`),
      );
    });
  });

  test("another client's commit does not turn its rollback into a failure", async () => {
    await same(async ({ dataSource, accounts }) => {
      const work = async (runner) => {
        await runner.query(`UPDATE accounts SET balance = 1 WHERE id = 'a'`);
        await accounts.findOneBy({ id: 'b' });
        await t.sql(`UPDATE accounts SET balance = 7 WHERE id = 'b'`);
        await fail();
      };
      await handMade(dataSource, work).catch(swallow);
    });
  });

  test('a refusal for an overlap is not stored', async () => {
    t.script.handler = ({ dataSource, charges, run }) =>
      handMade(dataSource, () => charges.save({}).then(run === 1 ? fail : swallow)).catch(swallow);
    const [first, second] = [
      await t.post('/run', { key: 'k' }),
      await t.post('/run', { key: 'k' }),
    ];
    expect([first.status, second.status, logs.join()]).toEqual([
      500,
      201,
      expect.stringContaining('overlapped'),
    ]);
  });
});
