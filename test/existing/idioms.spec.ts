import { Charge } from '../support/charge.entity.js';
import { until } from '../support/waiting.js';
import { causeOf, fail, swallow, useBothWays } from './both-ways.js';
import { RUNNER_IDIOMS } from './runner-idioms.js';
import { Line, Order, orderOf } from './shop.entities.js';

const { t, same, refused, subscribe } = useBothWays({ route: { timeoutMs: 5_000 } });

const REPOSITORY_IDIOMS = [
  [
    'a loop that draws references until one is free',
    async ({ charges }) => {
      for (let n = 1; n < 10; n++) {
        if (await charges.save({ reference: `slug-${n}` }).catch(swallow)) return n;
      }
    },
    { result: 3 },
    `INSERT INTO charges (reference) VALUES ('slug-1'), ('slug-2')`,
  ],
  [
    'a bulk import with allSettled()',
    async ({ charges }) => {
      const ends = await Promise.allSettled([...'abac'].map((r) => charges.save({ reference: r })));
      return ends.filter(({ status }) => status === 'rejected').length;
    },
    { result: 1, charges: ['a', 'b', 'c'] },
  ],
  [
    'a bulk save that falls back to single rows',
    async ({ charges }) => {
      const rows = () => [...'aba'].map((reference) => ({ reference }));
      await charges.save(rows(), { chunk: 1 }).catch(async () => {
        for (const row of rows()) await charges.save({ ...row, amount: 1 }).catch(swallow);
      });
    },
    { charges: ['a 1', 'b 1'] },
  ],
  [
    'a save() with { transaction: false } that keeps its first chunk',
    ({ charges }) =>
      charges
        .save([{ reference: 'a' }, { reference: 'a' }], { chunk: 1, transaction: false })
        .catch(causeOf),
    { result: '23505', charges: ['a'] },
  ],
  [
    'optimistic locking, with a second try',
    async ({ orders }) => {
      const { version } = await orders.save({ id: 'o' });
      await orders.save({ id: 'o', state: 'held' });
      const read = (version) =>
        orders.findOne({ where: { id: 'o' }, lock: { mode: 'optimistic', version } });
      const order = await read(version).catch(() => read(version + 1));
      return (await orders.save({ ...order, state: 'paid' })).version;
    },
    { result: 3, orders: ['o paid'] },
  ],
  [
    'a soft delete and its recovery',
    async ({ orders }) => {
      const [x, y] = await orders.save([{ id: 'x' }, { id: 'y' }]);
      await orders.softRemove([x, y]);
      await orders.recover(x);
      return orders.count();
    },
    { result: 1, orders: ['x new', 'y new deleted'] },
  ],
  [
    'a page of a join, with its count',
    async ({ orders }) => {
      await orders.save([orderOf('x', 'tea', 'cup'), orderOf('y', 'pot')]);
      const options = { relations: { lines: true }, order: { id: 'ASC' }, take: 1 };
      const [[first], total] = await orders.findAndCount(options);
      const [again] = await orders.find({ ...options, relationLoadStrategy: 'query' });
      return [first.lines.length, again.lines.length, total];
    },
    { result: [2, 2, 2] },
  ],
  [
    'a query builder with useTransaction()',
    async ({ accounts }) => {
      const set = (balance) =>
        accounts.createQueryBuilder().useTransaction(true).update().set({ balance }).execute();
      return [(await set(5)).affected, await set(-1).catch(causeOf)];
    },
    { result: [2, '23514'], accounts: { a: 5, b: 5 } },
  ],
  [
    'a locking read with useTransaction()',
    ({ accounts }) =>
      accounts.createQueryBuilder().useTransaction(true).setLock('pessimistic_write').getMany(),
    { result: [{ id: 'a' }, { id: 'b' }] },
  ],
  [
    'a function that writes, and one that raises',
    async ({ dataSource }) => [
      await dataSource.query(`SELECT debit('a', 30)`),
      await dataSource.query(`SELECT debit('a', 80)`).catch(causeOf),
    ],
    { result: [[{ debit: 70 }], '23514'], accounts: { a: 70 } },
    `CREATE OR REPLACE FUNCTION debit(who text, amount int) RETURNS int LANGUAGE sql AS
       'UPDATE accounts SET balance = balance - amount WHERE id = who RETURNING balance'`,
  ],
  [
    'a table that is made on demand',
    async ({ dataSource }) => {
      const insert = () => dataSource.query('INSERT INTO events_2030 VALUES (1) RETURNING *');
      return insert().catch(() =>
        dataSource.query('CREATE TABLE events_2030 (n int)').then(insert),
      );
    },
    { result: [{ n: 1 }] },
    'DROP TABLE IF EXISTS events_2030',
  ],
];

test.each(
  [...REPOSITORY_IDIOMS, ...RUNNER_IDIOMS].map(([name, handler, expected, setUp]) => [
    name,
    { handler, expected, setUp },
  ]),
)('%s', async (_, { handler, expected, setUp }) => {
  expect(await same(handler, { setUp })).toMatchObject(expected);
  await same((tools) => tools.accounts.update('b', { balance: 100 }).then(() => handler(tools)), {
    setUp,
  });
});

describe('a subscriber that audits each order', () => {
  const auditWith = (write) =>
    subscribe({ listenTo: () => Order, beforeInsert: (event) => write(event, event.entity.id) });
  const saveOrders =
    (...products) =>
    async ({ orders }) => {
      for (const product of products) await orders.save(orderOf(product, product)).catch(swallow);
    };

  test("through the event's manager, shares the fate of the save()", async () => {
    auditWith(({ manager }, reference) => manager.save(Charge, { reference }));
    expect((await same(saveOrders('tea', 'unknown'))).charges).toEqual(['tea']);
  });

  test.each([
    ['repository', (reference) => t.dataSource.manager.save(Charge, { reference })],
    [
      'transaction()',
      (reference) => t.dataSource.transaction((m) => m.save(Charge, { reference })),
    ],
  ])('through a %s of its own, which it awaits', async (_, write) => {
    auditWith((_, reference) => write(reference));
    expect((await same(saveOrders('tea', 'cup'))).charges).toEqual(['cup', 'tea']);
  });

  test('through a repository of its own, fails the request if the save() would undo that', () => {
    auditWith((_, reference) => t.dataSource.manager.insert(Charge, { reference }));
    return refused(saveOrders('unknown'), /rolled back over another query runner's write/);
  });

  test('through a repository that it does not await', async () => {
    auditWith((_, reference) => void t.dataSource.manager.save(Charge, { reference }));
    const settled = () => until(async () => (await t.charges()) === 2);
    expect((await same(saveOrders('tea', 'cup'), { settled })).charges).toEqual(['cup', 'tea']);
  });

  test('as best it can, while its own table refuses', async () => {
    auditWith(() => t.dataSource.manager.insert(Charge, { amount: null }).catch(swallow));
    expect((await same(saveOrders('tea'))).lines).toEqual(['tea tea']);
  });
});

test('a subscriber that vetoes the commit of one save()', async () => {
  subscribe({
    afterInsert: ({ queryRunner, entity }) => void (queryRunner.data.veto ||= entity.id === 'bad'),
    beforeTransactionCommit: ({ queryRunner }) => queryRunner.data.veto && fail(),
  });
  const { orders } = await same(async ({ orders }) => {
    for (const id of ['good', 'bad']) await orders.save({ id }).catch(swallow);
  });
  expect(orders).toEqual(['good new']);
});

test("a subscriber that keeps a total up to date, through the event's manager", async () => {
  subscribe({
    listenTo: () => Line,
    afterInsert: ({ manager }) => manager.query('UPDATE accounts SET balance = balance - 40'),
  });
  const outcome = await same(async ({ orders }) => {
    await orders.save(orderOf('x', 'tea'));
    return orders.save(orderOf('y', 'cup', 'pot')).catch(causeOf);
  });
  expect(outcome).toMatchObject({ result: '23514', accounts: { a: 60 }, orders: ['x new'] });
});
