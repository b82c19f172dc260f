// What apps do with transactions and query runners. Each idiom is right without the decorator.
import { Charge } from '../support/charge.entity.js';
import { handMade } from '../support/hand-made.js';
import { causeOf, fail, FOR_UPDATE, swallow } from './both-ways.js';
import { Account, Order } from './shop.entities.js';

const note = (manager, reference) => manager.insert(Charge, { reference });

async function withRunner(dataSource, work) {
  const runner = dataSource.createQueryRunner();
  try {
    return await work(runner);
  } finally {
    await runner.release();
  }
}

const DEFERRED = `DROP TABLE IF EXISTS seats;
  CREATE TABLE seats (place int UNIQUE DEFERRABLE INITIALLY DEFERRED, price int UNIQUE DEFERRABLE);
  INSERT INTO seats VALUES (1, 1), (2, 2)`;

/** Rows of a name, a handler, what it should come to, and SQL that sets it up. */
export const RUNNER_IDIOMS = [
  [
    'an import with a raw savepoint for each row',
    ({ dataSource }) =>
      handMade(dataSource, async (runner) => {
        for (const reference of ['one', 'one', 'two']) {
          await runner.query('SAVEPOINT each_row');
          await note(runner.manager, reference).then(
            () => runner.query('RELEASE SAVEPOINT each_row'),
            () => runner.query('ROLLBACK TO SAVEPOINT each_row'),
          );
        }
      }),
    { charges: ['one', 'two'] },
  ],
  [
    'a unit of work that begins only if no transaction is active',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        for (const end of ['commitTransaction', 'rollbackTransaction']) {
          if (!runner.isTransactionActive) await runner.startTransaction();
          await note(runner.manager, end);
          if (runner.isTransactionActive) await runner[end]();
        }
      }),
    { charges: ['commitTransaction'] },
  ],
  [
    'a finally that rolls back whatever is still active',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        await runner.startTransaction();
        await note(runner.manager, 'committed');
        await runner.commitTransaction();
        await note(runner.manager, 'after');
        if (runner.isTransactionActive) await runner.rollbackTransaction();
      }),
    { charges: ['after', 'committed'] },
  ],
  [
    'a catch that rolls back after the commit',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        await runner.startTransaction();
        await note(runner.manager, 'committed');
        await runner.commitTransaction();
        return runner.rollbackTransaction().catch((error) => error.name);
      }),
    { result: 'TransactionNotStartedError', charges: ['committed'] },
  ],
  [
    'one runner that commits in batches, and records the batch that failed',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        for (const batch of ['ab', 'cb', 'de']) {
          await runner.startTransaction();
          try {
            for (const reference of batch) await note(runner.manager, reference);
            await runner.commitTransaction();
          } catch {
            await runner.rollbackTransaction();
            await note(runner.manager, `failed ${batch}`);
          }
        }
      }),
    { charges: ['a', 'b', 'd', 'e', 'failed cb'] },
  ],
  [
    'a dry run that is always rolled back',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        await runner.startTransaction();
        await runner.manager.increment(Account, { id: 'a' }, 'balance', 5);
        return runner.manager.sum(Account, 'balance').finally(() => runner.rollbackTransaction());
      }),
    { result: 205, accounts: { a: 100 } },
  ],
  [
    'a commit that is not awaited before the release',
    async ({ dataSource }) => {
      const runner = dataSource.createQueryRunner();
      await runner.startTransaction();
      await note(runner.manager, 'paid');
      void runner.commitTransaction().finally(() => runner.release());
      await dataSource.query('SELECT pg_sleep(0.05)');
    },
    { charges: ['paid'] },
  ],
  [
    'a startTransaction() that is not awaited',
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        await runner.connect();
        void runner.startTransaction();
        await runner.manager.save(Order, { id: 'undone' });
        await runner.rollbackTransaction();
      }),
    { orders: [] },
  ],
  [
    'an SQL error that is swallowed in a transaction, whose commit is then a rollback',
    ({ dataSource }) =>
      dataSource.transaction(async (manager) => {
        await note(manager, 'once');
        const nested = (own) => note(own, 'once').catch(swallow);
        const cause = await manager.transaction(nested).catch(causeOf);
        await nested(manager);
        return cause;
      }),
    { result: '25P02', charges: [] },
  ],
  [
    'a custom repository, through withRepository()',
    ({ dataSource, accounts }) => {
      const wallets = accounts.extend({
        debit(id, amount) {
          return this.decrement({ id }, 'balance', amount);
        },
      });
      const debitBoth = (amount) =>
        dataSource.transaction(async (manager) => {
          await manager.withRepository(wallets).debit('a', 10);
          await manager.withRepository(wallets).debit('b', amount);
        });
      return debitBoth(10).then(() => debitBoth(500).catch(causeOf));
    },
    { result: '23514', accounts: { a: 90, b: 90 } },
  ],
  [
    "parallel saves on a transaction's manager",
    ({ dataSource }) =>
      dataSource.transaction(async (manager) => {
        await Promise.all(['x', 'y', 'z'].map((id) => manager.save(Order, { id })));
      }),
    { orders: ['x new', 'y new', 'z new'] },
  ],
  [
    'parallel writes in a transaction, of which one fails',
    ({ dataSource }) =>
      dataSource
        .transaction((manager) => Promise.all(['x', 'x', 'y', 'z'].map((r) => note(manager, r))))
        .catch(causeOf)
        .finally(() => note(dataSource.manager, 'failed')),
    { result: '23505', charges: ['failed'] },
  ],
  [
    'a job queue that takes rows with SKIP LOCKED',
    async ({ dataSource }) => {
      const take = () =>
        dataSource.transaction(async (manager) => {
          const lock = { ...FOR_UPDATE, onLocked: 'skip_locked' };
          const job = await manager.findOne(Order, { where: { state: 'new' }, lock });
          await manager.update(Order, job.id, { state: 'taken' });
          return job.id;
        });
      return (await Promise.all([take(), take()])).sort();
    },
    { result: ['x', 'y'] },
    `INSERT INTO orders (id, version) VALUES ('x', 1), ('y', 1)`,
  ],
  [
    'a counter under LOCK TABLE',
    async ({ dataSource }) => {
      const next = () =>
        dataSource.transaction(async (manager) => {
          await manager.query('LOCK TABLE charges IN EXCLUSIVE MODE');
          await note(manager, `invoice ${(await manager.count(Charge)) + 1}`);
        });
      await Promise.all([next(), next()]);
    },
    { charges: ['invoice 1', 'invoice 2'] },
  ],
  [
    'a swap under SET CONSTRAINTS, which ends with its transaction',
    async ({ dataSource }) => {
      await dataSource.transaction(async (manager) => {
        await manager.query('SET CONSTRAINTS ALL DEFERRED');
        await manager.query('UPDATE seats SET price = 2 WHERE place = 1');
        await manager.query('UPDATE seats SET price = 1 WHERE place = 2');
      });
      return dataSource.query('INSERT INTO seats VALUES (3, 1)').catch(causeOf);
    },
    { result: '23505' },
    DEFERRED,
  ],
  [
    'a report in a read-only transaction, and then a write',
    async ({ dataSource }) => {
      const total = await dataSource.transaction(async (manager) => {
        await manager.query('SET TRANSACTION READ ONLY');
        return manager.sum(Account, 'balance');
      });
      await note(dataSource.manager, `total ${total}`);
    },
    { charges: ['total 200'] },
  ],
  [
    'an isolation level that is set by SQL',
    ({ dataSource }) =>
      dataSource.transaction(async (manager) => {
        await manager.query('SET TRANSACTION ISOLATION LEVEL READ COMMITTED');
        await note(manager, 'paid');
      }),
    { charges: ['paid'] },
  ],
  [
    'a failure that is recorded after the rollback',
    ({ dataSource, orders }) =>
      handMade(dataSource, ({ manager }) => manager.save(Order, { id: 'o' }).then(fail))
        .catch(() => orders.save({ id: 'o', state: 'failed' }))
        .then(swallow),
    { orders: ['o failed'] },
  ],
  [
    "the pg client behind a runner, with pg's own result",
    ({ dataSource }) =>
      withRunner(dataSource, async (runner) => {
        const client = await runner.connect();
        const text = 'INSERT INTO charges (reference) VALUES ($1) RETURNING reference';
        const insert = () => client.query({ text, values: ['raw'], rowMode: 'array' });
        return [(await insert()).rows, await insert().catch(causeOf), client.escapeLiteral("'")];
      }),
    { result: [[['raw']], '23505', "''''"], charges: ['raw'] },
  ],
];
