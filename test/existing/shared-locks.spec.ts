import { AsyncResource } from 'node:async_hooks';
import { ConflictException, HttpException, UseInterceptors } from '@nestjs/common';
import { Mutex } from 'async-mutex';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import pLimit from 'p-limit';
import { catchError, concatMap, delay, identity } from 'rxjs';
import { logs } from '../support/app.js';
import { handMade } from '../support/hand-made.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';
import { fail, swallow, useBothWays } from './both-ways.js';
import { countOf, makeStallsLast, times, traffic } from './traffic.js';

let operator;
beforeEach(() => (operator = identity));
afterEach(closeApps);
const piping = { intercept: (_, next) => next.handle().pipe(operator) };
makeStallsLast();
const { t } = useBothWays({ route: { timeoutMs: 20_000 }, decorators: [UseInterceptors(piping)] });

const decline = () => Promise.reject(new HttpException('Declined', 402));
const bound = (limit) => (task) => limit(AsyncResource.bind(task));
const exclusively = (mutex) => (task) => mutex.runExclusive(task);
const statuses = (answers) => answers.map(({ status }) => status);
const references = async () =>
  (await t.sql('SELECT reference FROM charges ORDER BY 1')).map((row) => row.reference);

describe.each([
  ['a mutex', () => exclusively(new Mutex())],
  ['a bound limiter', () => bound(pLimit(1))],
])('behind %s', (_, makeQueue) => {
  test.each([
    ['/plain', 0],
    ['/run', 1],
  ])('a decline on %s costs at most %d other request a retry', async (path, perDecline) => {
    const enqueue = makeQueue();
    t.script.handler = ({ charges, body }) =>
      enqueue(async () => {
        await charges.save({ reference: `${body.id}` });
        if (body.id % 20 === 7) await decline();
      });
    const answers = await traffic(
      t,
      path,
      20,
      times(100, (id) => ({ id })),
    );
    const declined = answers.filter((_, id) => id % 20 === 7);
    expect(countOf(answers, 503)).toBeLessThanOrEqual(declined.length * perDecline);
    expect(countOf(answers, 201) + countOf(answers, 402) + countOf(answers, 503)).toBe(100);
    const kept = answers.flatMap(({ status }, id) =>
      status === 201 || !perDecline ? `${id}` : [],
    );
    expect((await references()).sort()).toEqual(kept.sort());
  });

  test('one throw among twenty run() calls rejects at most one other', async () => {
    const enqueue = makeQueue();
    const save = (id) => t.dataSource.manager.save('charges', { amount: id });
    const ends = await Promise.allSettled(
      times(20, (id) =>
        t.idempotency.run({ consumer: 'import', key: id }, () =>
          enqueue(() => save(id).then(id === 0 ? fail : swallow)),
        ),
      ),
    );
    const kept = ends.filter(({ status }) => status === 'fulfilled').length;
    expect([kept >= 18, await t.charges()]).toEqual([true, kept]);
  });

  test.each([
    ['writes', ({ charges }) => charges.save({})],
    [
      'updates of different rows',
      ({ charges, run }) => charges.upsert({ reference: `${run}` }, ['reference']),
    ],
    [
      'a write and a read of another table',
      ({ charges, accounts }) => charges.save({}).then(() => accounts.count()),
    ],
  ])('requests that queue twice for %s do not wait for each other', async (_, task) => {
    const enqueue = makeQueue();
    const accounts = t.dataSource.getRepository('accounts');
    t.script.handler = async (tools) => {
      await enqueue(() => task({ ...tools, accounts }));
      await enqueue(() => task({ ...tools, accounts }));
    };
    expect(countOf(await traffic(t, '/run', 8, times(40, swallow)), 201)).toBe(40);
  });

  test('a request does not wait for one that needs its row lock', async () => {
    const enqueue = makeQueue();
    await t.sql(`INSERT INTO charges (reference) VALUES ('total')`);
    t.script.handler = async ({ charges }) => {
      await enqueue(() => charges.save({}));
      await sleep(Math.random() * 5);
      await charges.increment({ reference: 'total' }, 'amount', 1);
    };
    expect(countOf(await traffic(t, '/run', 6, times(24, swallow)), 201)).toBe(24);
  });
});

test("a net's refusal is not stored, whatever an interceptor makes of it", async () => {
  operator = catchError(() => Promise.reject(new ConflictException()));
  const [mutex, queued] = [new Mutex(), gate()];
  t.script.handler = ({ charges, run }) => {
    const task = () => queued.pass().then(() => charges.save({}));
    const result = mutex.runExclusive(task).then(run === 1 ? decline : swallow);
    if (run === 2) queued.open();
    return result;
  };
  const first = t.post('/run');
  await queued.reached;
  expect([(await t.post('/run', { key: 'k' })).status, (await first).status]).toEqual([409, 409]);
  expect([(await t.post('/run', { key: 'k' })).status, await t.charges()]).toEqual([201, 1]);
});

describe('a mutex whose handler returns straight after it', () => {
  beforeAll(() =>
    t.sql(`
      CREATE TABLE entries (wallet int, amount int);
      CREATE VIEW balances AS SELECT wallet, sum(amount) AS balance FROM entries GROUP BY 1;
      CREATE FUNCTION balance_of(id int) RETURNS bigint LANGUAGE sql STABLE AS
        'SELECT sum(amount) FROM entries WHERE wallet = id';
      CREATE FUNCTION withdraw(id int) RETURNS void LANGUAGE sql AS
        'INSERT INTO entries VALUES (id, -100)';
      CREATE TABLE withdrawals (wallet int);
      CREATE FUNCTION book() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM withdraw(NEW.wallet); RETURN NULL; END $$;
      CREATE TRIGGER book AFTER INSERT ON withdrawals FOR EACH ROW EXECUTE FUNCTION book()`),
  );
  const SUM = 'SELECT sum(amount) AS balance FROM entries WHERE wallet = $1';
  const INSERT = 'INSERT INTO entries VALUES ($1, -100)';

  // The second request comes when the mutex is free again, so nobody wakes it.
  test.each([
    ['an interceptor', SUM, INSERT],
    ['a view', 'SELECT balance FROM balances WHERE wallet = $1', INSERT],
    ['a function that reads', 'SELECT balance_of($1) AS balance', INSERT],
    ['a function that writes', SUM, 'SELECT withdraw($1)'],
    ['a trigger', SUM, 'INSERT INTO withdrawals VALUES ($1)'],
    ['a CTE', SUM, `WITH added AS (${INSERT} RETURNING 1) SELECT * FROM added`],
  ])('holds through %s', async (_, read, write) => {
    await t.sql('TRUNCATE entries; INSERT INTO entries SELECT generate_series(0, 3), 100');
    operator = delay(30);
    const wallets = times(4, () => ({ mutex: new Mutex(), released: gate(), visits: 0 }));
    t.script.handler = async ({ dataSource, body: { id } }) => {
      const { mutex, released } = wallets[id];
      if (wallets[id].visits++) await released.pass().then(() => sleep(1));
      else await released.reached;
      const debit = async () => {
        if ((await dataSource.query(read, [id]))[0].balance < 100) throw new ConflictException();
        await dataSource.query(write, [id]);
      };
      await mutex.runExclusive(debit).finally(released.open);
    };
    const answers = await traffic(
      t,
      '/run',
      8,
      times(8, (at) => ({ id: at % 4 })),
    );
    expect([countOf(answers, 201), countOf(answers, 409)]).toEqual([4, 4]);
    expect(await t.count('balances WHERE balance <> 0')).toBe(0);
  });

  test.each([
    ['another table', 'SELECT count(*) FROM charges', false],
    ['a table that is named like a keyword', 'SELECT * FROM charges ORDER BY id', false],
    ['the same table', 'SELECT * FROM "order"', true],
  ])('a read of %s waits for a commit only if it could see it', async (_, sql, waits) => {
    await t.sql('CREATE TABLE IF NOT EXISTS "order" (id int)');
    const [intercepted, events] = [gate(), []];
    t.script.handler = async ({ dataSource, run }) => {
      if (run === 1) return void (await dataSource.query('INSERT INTO "order" VALUES (1)'));
      await dataSource.query(sql);
      events.push('read');
    };
    operator = (source) =>
      source.pipe(concatMap(() => (t.script.runs === 1 ? intercepted.pass() : [1])));
    const writer = t.post('/run');
    await intercepted.reached;
    const reader = t.post('/run');
    await until(() => t.script.runs === 2);
    await Promise.race([reader, sleep(waits ? 100 : 700)]);
    events.push('commit');
    intercepted.open();
    expect(statuses(await Promise.all([writer, reader]))).toEqual([201, 201]);
    expect(events).toEqual(waits ? ['commit', 'read'] : ['read', 'commit']);
  });
});

describe('lock()', () => {
  const debit = async ({ idempotency, charges }) => {
    await idempotency.lock('wallet');
    if ((await charges.sum('amount')) < 100) throw new ConflictException();
    await charges.save({ amount: -100 });
    await sleep(5);
  };

  test.each([
    ['a handler', debit],
    ['a step', (tools) => tools.idempotency.step('debit', () => debit(tools)).then(swallow)],
  ])('in %s keeps out the requests of every instance until the commit', async (_, handler) => {
    await t.sql('INSERT INTO charges (amount) VALUES (500)');
    const other = await oneApp({ database: t.database });
    t.script.handler = other.script.handler = handler;
    const both = await Promise.all(
      [t, other].map((app) => traffic(app, '/run', 6, times(6, swallow))),
    );
    expect([countOf(both.flat(), 201), countOf(both.flat(), 409)]).toEqual([5, 7]);
  });

  test("meets neither a key's lock, nor an app's, nor another name's", async () => {
    const held = gate();
    t.script.handler = async ({ idempotency, dataSource, body }) => {
      await idempotency.lock(body.name);
      if (body.holds) return held.pass();
      return dataSource.query(`SELECT pg_try_advisory_xact_lock(7) AS by_id,
        pg_try_advisory_xact_lock(hashtext('7')) AS by_name`);
    };
    const holder = t.post('/run', { body: { name: '7', holds: true } });
    await held.reached;
    const { json } = await t.post('/run', { key: '7', body: { name: '8' } });
    // Two releases that run side by side must take the same lock.
    const ids = await t.sql(`SELECT classid::int, objid::int FROM pg_locks WHERE objsubid = 2
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`);
    held.open();
    await holder;
    expect([json, ids]).toEqual([
      [{ by_id: true, by_name: true }],
      [{ classid: -986300298, objid: 334778274 }],
    ]);
  });

  test('survives a failed statement, and may be taken in a hand-made transaction that is undone', async () => {
    t.script.handler = async ({ idempotency, dataSource, charges }) => {
      await idempotency.lock('kept');
      await charges.insert({ amount: null }).catch(swallow);
      await handMade(dataSource, () => idempotency.lock('undone').then(fail)).catch(swallow);
      return dataSource.query(
        'SELECT count(*)::int FROM pg_locks WHERE objsubid = 2 AND pid = pg_backend_pid()',
      );
    };
    expect((await t.post('/run')).json).toEqual([{ count: 1 }]);
  });

  test.each([
    ['before a step', {}, ({ idempotency }) => idempotency.step('late', swallow), 'before step()'],
    ['at REPEATABLE READ', { isolationLevel: 'REPEATABLE READ' }, swallow, 'protects nothing'],
    ['at SERIALIZABLE', { isolationLevel: 'SERIALIZABLE' }, swallow, 'protects nothing'],
  ])('is refused %s, where it would not hold', async (_, route, then, reason) => {
    const own = await oneApp({ route });
    own.script.handler = (tools) => tools.idempotency.lock('wallet').then(() => then(tools));
    expect([(await own.post('/run')).status, logs.join()]).toEqual([
      500,
      expect.stringContaining(reason),
    ]);
  });

  test('needs a request and a name', async () => {
    await expect(t.idempotency.lock('wallet')).rejects.toThrow('@Idempotent()');
    await expect(t.idempotency.lock(undefined)).rejects.toThrow('needs a name');
  });

  test('works on MemoryStore too', async () => {
    const own = await oneApp({ store: () => new MemoryStore() });
    await own.sql('INSERT INTO charges (amount) VALUES (200)');
    own.script.handler = (tools) => tools.idempotency.lock('wallet').then(() => debit(tools));
    expect(countOf(await traffic(own, '/run', 5, times(5, swallow)), 201)).toBe(2);
  });
});
