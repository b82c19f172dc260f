import { Session } from 'node:inspector/promises';
import { logs } from '../support/app.js';
import { handMade } from '../support/hand-made.js';
import { IS_LONG } from '../support/long-form.js';
import { gate, sleep } from '../support/waiting.js';
import { fail, FOR_UPDATE, swallow, useBothWays } from './both-ways.js';
import { Account } from './shop.entities.js';

const { plain, decorated, same } = useBothWays({
  route: { timeoutMs: process.env.TEST_GROWTH || IS_LONG ? 600_000 : 20_000 },
});

const lock = (manager, id) => manager.findOne(Account, { where: { id }, lock: FOR_UPDATE });
async function addOne(manager, id, pause = async () => {}) {
  const { balance } = await lock(manager, id);
  await pause();
  await manager.update(Account, id, { balance: balance + 1 });
}
const KINDS = {
  'transaction()': (dataSource, work) => dataSource.transaction(work),
  'a hand-made transaction': (dataSource, work) =>
    handMade(dataSource, ({ manager }) => work(manager)),
};

describe.each(Object.entries(KINDS))('serial code in %s', (_, inner) => {
  test('locks A twice, updates A, updates B', async () => {
    const { accounts } = await same(({ dataSource }) => inner(dataSource, lockTwiceAndUpdate));
    expect(accounts).toEqual({ a: 101, b: 99 });
  });

  test('locks A while a repository updates B', async () => {
    const { accounts } = await same(({ dataSource, accounts }) =>
      inner(dataSource, (manager) =>
        addOne(manager, 'a', () => accounts.decrement({ id: 'b' }, 'balance', 1)),
      ),
    );
    expect(accounts).toEqual({ a: 101, b: 99 });
  });

  test('finds no row to lock, so a repository inserts it', async () => {
    const { accounts } = await same(({ dataSource, accounts }) =>
      inner(dataSource, async (manager) => {
        if (!(await lock(manager, 'c'))) await accounts.insert({ id: 'c' });
        await addOne(manager, 'c');
      }),
    );
    expect(accounts.c).toBe(101);
  });

  test('updates A while a repository reads B, and is rolled back', async () => {
    const { accounts } = await same(({ dataSource, accounts }) =>
      inner(dataSource, async (manager) => {
        await addOne(manager, 'a');
        await accounts.findOneBy({ id: 'b' }).then(fail);
      }).catch(swallow),
    );
    expect(accounts).toEqual({ a: 100, b: 100 });
  });
});

async function lockTwiceAndUpdate(manager) {
  await lock(manager, 'a');
  await addOne(manager, 'a');
  await manager.update(Account, 'b', { balance: 99 });
}

test('plain repositories lock and update in any order too', async () => {
  const outcome = await decorated(({ dataSource }) => lockTwiceAndUpdate(dataSource.manager));
  expect(outcome).toMatchObject({ status: 201, accounts: { a: 101, b: 99 } });
});

describe.each(Object.entries(KINDS))('%s keeps its results, or the request fails', (_, inner) => {
  async function sameOrRefused(handler) {
    const [without, under] = [await plain(handler), await decorated(handler)];
    if (under.status !== 500) return expect(under).toEqual(without);
    expect([under.accounts, logs.join()]).toEqual([
      { a: 100, b: 100 },
      expect.stringMatching(/inner transaction|hand-made/i),
    ]);
  }

  /** Starts `other` once `work` has reached its pause, and gives it time to get in the way. */
  function interleave(dataSource, work, other) {
    const paused = gate();
    const pause = () => Promise.race([paused.pass(), sleep(30)]);
    return Promise.allSettled([
      inner(dataSource, (manager) => work(manager, pause)),
      paused.reached.then(other).finally(paused.open),
    ]);
  }

  const NEIGHBOURS = {
    'transaction()': (dataSource) => dataSource.transaction((manager) => addOne(manager, 'a')),
    'hand-made transaction': (dataSource) =>
      handMade(dataSource, ({ manager }) => addOne(manager, 'a')),
    'increment()': ({ manager }) => manager.increment(Account, { id: 'a' }, 'balance', 1),
  };

  describe.each(Object.entries(NEIGHBOURS))('beside a parallel %s', (_, neighbour) => {
    test('of the row that it has locked', () =>
      sameOrRefused(({ dataSource }) =>
        interleave(
          dataSource,
          (manager, pause) => addOne(manager, 'a', pause),
          () => neighbour(dataSource),
        ).then(swallow),
      ));

    test('of a row that it locked long ago, in a nested transaction', () =>
      sameOrRefused(({ dataSource }) =>
        interleave(
          dataSource,
          async (manager, pause) => {
            const { balance } = await manager.transaction((nested) => lock(nested, 'a'));
            for (let i = 0; i < 12; i++) await lock(manager, 'b');
            await pause();
            await manager.update(Account, 'a', { balance: balance + 1 });
          },
          () => neighbour(dataSource),
        ).then(swallow),
      ));

    test('when it is rolled back', () =>
      sameOrRefused(({ dataSource }) =>
        interleave(
          dataSource,
          (manager, pause) => addOne(manager, 'b').then(pause).then(fail),
          () => neighbour(dataSource),
        ).then(swallow),
      ));
  });

  test.each(['SELECT pg_advisory_xact_lock(7)', 'LOCK TABLE accounts'])(
    'beside a parallel transaction() that also says %s',
    (sql) => {
      const addOneUnderLock = async (manager, pause) => {
        await manager.query(sql);
        const { balance } = await manager.findOneBy(Account, { id: 'a' });
        await pause?.();
        await manager.update(Account, 'a', { balance: balance + 1 });
      };
      return sameOrRefused(({ dataSource }) =>
        interleave(dataSource, addOneUnderLock, () => dataSource.transaction(addOneUnderLock)).then(
          swallow,
        ),
      );
    },
  );

  test('beside a parallel read of a write that it then rolls back', () =>
    sameOrRefused(({ dataSource, accounts }) =>
      interleave(
        dataSource,
        (manager, pause) => addOne(manager, 'a').then(pause).then(fail),
        () => accounts.findOneBy({ id: 'a' }),
      ).then(([, read]) => read.value),
    ));
});

describe('work grows in proportion', () => {
  const large = Number(process.env.TEST_GROWTH ?? (IS_LONG ? 10_000 : 160));
  const setUp = `INSERT INTO accounts SELECT generate_series(1, ${large})`;

  /** Counts every function call in the process, which covers statements, rows and wake-ups. */
  async function callsOf(handler, size) {
    const ids = Array.from({ length: size }, (_, i) => `${i + 1}`);
    const session = new Session();
    session.connect();
    await session.post('Profiler.enable');
    await session.post('Profiler.startPreciseCoverage', { callCount: true });
    const outcome = await decorated(({ dataSource }) => handler(dataSource, ids).then(swallow), {
      setUp,
    });
    const { result: scripts } = await session.post('Profiler.takePreciseCoverage');
    session.disconnect();
    expect(Object.values(outcome.accounts).filter((n) => n === 101)).toHaveLength(size);
    const calls = scripts
      .filter(({ url }) => url.includes('/libs/idempotency/'))
      .flatMap(({ functions }) => functions.map(({ ranges }) => ranges[0].count));
    return calls.reduce((sum, count) => sum + count);
  }

  const inSeries = async (ids, work) => {
    for (const id of ids) await work(id);
  };

  test.each([
    ['lock-and-update pairs', ({ manager }, ids) => inSeries(ids, (id) => addOne(manager, id))],
    [
      'the same in a hand-made transaction',
      (dataSource, ids) =>
        handMade(dataSource, ({ manager }) => inSeries(ids, (id) => addOne(manager, id))),
    ],
    [
      'parallel transaction() calls',
      (dataSource, ids) =>
        Promise.all(ids.map((id) => dataSource.transaction((manager) => addOne(manager, id)))),
    ],
    [
      'parallel save() calls',
      ({ manager }, ids) =>
        Promise.all(ids.map((id) => manager.save(Account, { id, balance: 101 }))),
    ],
  ])(
    'to the number of %s',
    async (_, handler) => {
      const [few, many] = [await callsOf(handler, large / 4), await callsOf(handler, large)];
      expect(many / few).toBeGreaterThan(2);
      expect(many / few).toBeLessThan(5);
    },
    600_000,
  );
});
