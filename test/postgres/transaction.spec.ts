import { EventEmitter, once } from 'node:events';
import { BadRequestException } from '@nestjs/common';
import { Repository } from 'typeorm';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { createDatabase } from '../support/database.js';
import { handMade } from '../support/hand-made.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const t = useApp();
afterEach(closeApps);
const refuse = () => Promise.reject(new BadRequestException());
const INSERT = 'INSERT INTO charges DEFAULT VALUES';

describe.each([
  ['save()', ({ charges }) => charges.save({})],
  ['insert()', ({ charges }) => charges.insert({})],
  ['the EntityManager', ({ dataSource }) => dataSource.manager.save(Charge, {})],
  [
    'a custom repository',
    ({ dataSource }) => new Repository(Charge, dataSource.createEntityManager()).save({}),
  ],
  [
    'a query builder',
    ({ dataSource }) => dataSource.createQueryBuilder().insert().into(Charge).values({}).execute(),
  ],
  ['dataSource.query()', ({ dataSource }) => dataSource.query(INSERT)],
  [
    'dataSource.transaction()',
    ({ dataSource }) => dataSource.transaction((manager) => manager.save(Charge, {})),
  ],
  [
    'a hand-made transaction',
    ({ dataSource }) => handMade(dataSource, (runner) => runner.query(INSERT)),
  ],
  [
    "a runner's own client",
    async ({ dataSource }) =>
      (await dataSource.createQueryRunner().connect()).query({ text: INSERT }),
  ],
  [
    'a timer',
    ({ charges }) => new Promise((resolve) => setTimeout(() => resolve(charges.save({})), 1)),
  ],
])('%s', (_, write) => {
  test("shares the request's fate", async () => {
    t.script.handler = (tools) => write(tools).then(refuse);
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([400, 0]);
    t.script.handler = (tools) => write(tools).then(() => tools.charges.count());
    expect([(await t.post('/run')).text, await t.charges()]).toEqual(['1', 1]);
  });

  test('works as ever on an undecorated route', async () => {
    t.script.handler = (tools) => write(tools).then(refuse);
    expect([(await t.post('/plain')).status, await t.charges()]).toEqual([400, 1]);
    for (const runner of [...t.dataSource.driver.connectedQueryRunners]) await runner.release();
  });
});

test('a plain repository can take a pessimistic lock, which holds off other requests', async () => {
  await t.sql(INSERT);
  t.script.handler = async ({ charges }) => {
    const [row] = await charges.find({ lock: { mode: 'pessimistic_write' } });
    await sleep(10);
    await charges.update(row.id, { amount: row.amount + 1 });
  };
  await Promise.all(Array.from({ length: 8 }, () => t.post('/run')));
  expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 8 }]);
});

test('rows can be written while others are streamed', async () => {
  t.script.handler = async ({ charges, dataSource }) => {
    await dataSource.query('INSERT INTO charges (amount) SELECT generate_series(1, 250)');
    const rows = await charges.createQueryBuilder('c').where('amount > :n', { n: 0 }).stream();
    for await (const row of rows) await charges.delete(row.c_id);
    return charges.count();
  };
  expect((await t.post('/run')).text).toBe('0');
});

test.each(['COMMIT', ' begin', `${INSERT}; /* done */ COMMIT;`, 'ROLLBACK'])(
  'a raw "%s" fails the request, even if caught',
  async (sql) => {
    t.script.handler = async ({ dataSource }) => {
      await dataSource.query(INSERT);
      await dataSource.query(sql).catch(() => {});
    };
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([500, 0]);
    expect(logs.join()).toContain('A raw BEGIN, COMMIT or ROLLBACK');
  },
);

test("the handler's search_path and role do not reach the record", async () => {
  t.script.handler = ({ dataSource }) =>
    dataSource
      .query(`${INSERT}; SET LOCAL search_path = ''; SET LOCAL ROLE pg_monitor`)
      .then(() => 'ok');
  expect([(await t.post('/run')).text, await t.records()]).toEqual(['ok', 1]);
});

describe('isolation', () => {
  const level = async ({ dataSource }) => {
    await dataSource.query('SELECT pg_current_xact_id()');
    return (await dataSource.query('SHOW transaction_isolation'))[0].transaction_isolation;
  };

  test("is the route's, else the data source's, else the database's", async () => {
    const database = await createDatabase();
    await t.sql(
      `ALTER DATABASE ${new URL(database.url).pathname.slice(1)} SET default_transaction_isolation = 'repeatable read'`,
    );
    const typeorm = { isolationLevel: 'SERIALIZABLE' };
    const levels = [];
    for (const config of [
      { typeorm, route: { isolationLevel: 'READ COMMITTED' } },
      { typeorm },
      {},
    ]) {
      const own = await oneApp({ database, ...config });
      own.script.handler = level;
      levels.push((await own.post('/run')).text);
    }
    expect(levels).toEqual(['read committed', 'serializable', 'repeatable read']);
  });

  test('a stricter inner transaction is an error that names isolationLevel', async () => {
    t.script.handler = (tools) =>
      tools.dataSource.transaction('READ COMMITTED', () => level(tools));
    expect((await t.post('/run')).status).toBe(201);
    t.script.handler = (tools) => tools.dataSource.transaction('SERIALIZABLE', () => level(tools));
    expect((await t.post('/run')).status).toBe(500);
    expect(logs.join()).toContain("isolationLevel: 'SERIALIZABLE'");
  });
});

describe('subscribers', () => {
  let heard;
  const subscriber = {
    afterTransactionStart: () => void heard.push('start'),
    beforeTransactionCommit: ({ manager }) => manager.query('UPDATE charges SET amount = 9'),
    async afterTransactionCommit({ manager }) {
      heard.push(`commit: ${await t.records()} record, ${await manager.count(Charge)} charge`);
    },
    afterTransactionRollback: () => void heard.push('rollback'),
  };
  beforeEach(() => ((heard = []), void t.dataSource.subscribers.push(subscriber)));
  afterEach(() => void t.dataSource.subscribers.pop());

  describe.each([
    ['save()', ({ charges }) => charges.save({})],
    [
      'transaction()',
      ({ dataSource }) => dataSource.transaction((manager) => manager.save(Charge, {})),
    ],
  ])('of %s', (_, write) => {
    test('hear of the commit after the real one', async () => {
      t.script.handler = (tools) => write(tools).then(() => sleep(30));
      await t.post('/run');
      await until(() => heard.length === 2);
      expect(heard).toEqual(['start', 'commit: 1 record, 1 charge']);
      expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 9 }]);
    });

    test('hear of a rollback instead', async () => {
      t.script.handler = (tools) => write(tools).then(refuse);
      await t.post('/run');
      expect(heard).toEqual(['start', 'rollback']);
    });
  });
});

test('replica reads use the transaction', async () => {
  const [database, replica] = [t.database, await createDatabase()];
  const replication = { master: { url: database.url }, slaves: [{ url: replica.url }] };
  const own = await oneApp({ database, typeorm: { url: undefined, replication } });
  own.script.handler = ({ charges }) => charges.save({}).then(() => charges.count());
  expect((await own.post('/run')).text).toBe('1');
  // The stand-in replica has no tables, which shows that other routes still read from it.
  expect((await own.post('/plain')).status).toBe(500);
});

test('the query cache gets no uncommitted rows, and its readers are not blocked', async () => {
  const [own, held] = [await oneApp({ typeorm: { cache: { duration: 60_000 } } }), gate()];
  own.script.handler = async ({ charges }) => {
    await charges.save({});
    await charges.count({ cache: true });
    await held.pass();
  };
  const answer = own.post('/run');
  await held.reached;
  expect(await own.dataSource.getRepository(Charge).count({ cache: true })).toBe(0);
  held.open();
  await answer;
  expect(await own.count('"query-result-cache"')).toBe(1);
});

describe('work that outlives the request', () => {
  test('runs on the pool after a commit', async () => {
    t.script.handler = ({ charges }) => void sleep(50).then(() => charges.save({}));
    await t.post('/run');
    await until(async () => (await t.charges()) === 1);
    expect(await t.openTransactions()).toBe(0);
  });

  test('leaves no row after a rollback', async () => {
    let lateWork;
    const insertHundred = async (charges) => {
      for (let i = 0; i < 100; i++) await charges.insert({});
    };
    t.script.handler = ({ charges }) =>
      Promise.all([refuse(), (lateWork = insertHundred(charges))]);
    expect((await t.post('/run')).status).toBe(400);
    await lateWork;
    expect(await t.charges()).toBe(0);
  });

  test('is rolled back for as long as the handler runs, and at least timeoutMs', async () => {
    const [own, events] = [await oneApp({ route: { timeoutMs: 500 } }), new EventEmitter()];
    const results = [];
    const attempt = async (charges, reference) => results.push(await charges.insert({ reference }));
    own.script.handler = async ({ charges }) => {
      void once(events, 'long after').then(() => attempt(charges, 'long after'));
      await sleep(1300);
      await attempt(charges, 'in the handler');
    };
    expect((await own.post('/run')).status).toBe(503);
    await until(() => results.length === 1);
    await sleep(10);
    events.emit('long after');
    await until(() => results.length === 2);
    expect(await own.sql('SELECT reference FROM charges')).toEqual([{ reference: 'long after' }]);
  });
});
