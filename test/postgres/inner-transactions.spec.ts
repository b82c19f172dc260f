import fc from 'fast-check';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { handMade } from '../support/hand-made.js';
import { useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const t = useApp({ route: { timeoutMs: 5_000 } });
const amounts = async () =>
  (await t.sql('SELECT amount FROM charges ORDER BY 1')).map((row) => row.amount);
const fail = () => Promise.reject(new Error('on purpose'));
const swallow = () => {};
const run = async (handler, path = '/run') => {
  t.script.handler = async (tools) => void (await handler(tools));
  return (await t.post(path)).status;
};

async function increment(manager, pauseMs = 5) {
  const [row] = await manager.find(Charge, { lock: { mode: 'pessimistic_write' } });
  await sleep(pauseMs);
  await manager.update(Charge, row.id, { amount: row.amount + 1 });
}

describe('what works', () => {
  test.each([
    ['transaction()', (dataSource, work) => dataSource.transaction(work)],
    [
      'a hand-made transaction',
      (dataSource, work) => handMade(dataSource, (runner) => work(runner.manager)),
    ],
  ])('%s keeps its own fate, SQL errors included', async (_, inner) => {
    const status = await run(async ({ charges, dataSource }) => {
      await charges.save({ amount: 1 });
      await inner(dataSource, (manager) => manager.save(Charge, { amount: 2 }).then(fail)).catch(
        swallow,
      );
      await inner(dataSource, (manager) => manager.query('SELECT 1 / 0')).catch(swallow);
      await inner(dataSource, async (manager) => {
        await manager.save(Charge, { amount: 3 });
        await manager
          .transaction((nested) => nested.save(Charge, { amount: 4 }).then(fail))
          .catch(swallow);
      });
    });
    expect([status, await amounts()]).toEqual([201, [1, 3]]);
  });

  test('parallel save() calls', async () => {
    await run(({ charges }) =>
      Promise.all([1, 2, 3].map((amount) => charges.save([{ amount }, { amount }]))),
    );
    expect(await amounts()).toEqual([1, 1, 2, 2, 3, 3]);
  });

  test('parallel transaction() calls take turns, so no update is lost', async () => {
    await t.sql('INSERT INTO charges DEFAULT VALUES');
    await run(({ dataSource }) =>
      Promise.all([1, 2, 3, 4].map(() => dataSource.transaction((manager) => increment(manager)))),
    );
    expect(await amounts()).toEqual([4]);
  });

  test('a transaction() may wait for a read that began outside it', async () => {
    const status = await run(({ charges, dataSource }) => {
      const count = sleep(20).then(() => charges.count());
      return dataSource.transaction(() => count);
    });
    expect(status).toBe(201);
  });

  test('a save() inside a hand-made transaction', async () => {
    await run(({ charges, dataSource }) =>
      handMade(dataSource, async (runner) => {
        await runner.manager.save(Charge, { amount: 1 });
        await charges.save({ amount: 2 });
        await dataSource.transaction((manager) => manager.save(Charge, { amount: 3 }));
        await runner.manager.save(Charge, { amount: 4 });
      }),
    );
    expect(await amounts()).toEqual([1, 2, 3, 4]);
  });

  test('an unawaited transaction() is committed whole', async () => {
    await run(async ({ dataSource }) => {
      const begun = gate();
      void dataSource.transaction(async (manager) => {
        await manager.save(Charge, { amount: 1 });
        void begun.pass();
        await sleep(50);
        await manager.save(Charge, { amount: 2 });
      });
      await begun.reached;
    });
    expect(await amounts()).toEqual([1, 2]);
  });

  test('an answer that ends inside a transaction() commits it so far; the rest is a transaction too', async () => {
    const [held, finished] = [gate(), gate()];
    const status = await run(
      ({ dataSource, response }) =>
        dataSource
          .transaction(async (manager) => {
            await manager.save(Charge, { amount: 1 });
            response.send('sent');
            await held.pass();
            await manager.save(Charge, { amount: 2 }).then(fail);
          })
          .catch(() => void finished.pass()),
      '/res',
    );
    held.open();
    await finished.reached;
    expect([status, await amounts(), await t.openTransactions()]).toEqual([201, [1], 0]);
  });

  test('any tree of parallel and failing transactions keeps exactly the writes that should stay', async () => {
    const { node } = fc.letrec((tie) => ({
      node: fc.oneof(
        { maxDepth: 3 },
        fc.record({ pauseMs: fc.nat(2), viaManager: fc.boolean() }),
        fc.record({
          fails: fc.boolean(),
          steps: fc.array(tie('node'), { minLength: 1, maxLength: 3 }),
        }),
      ),
    }));
    const property = fc.asyncProperty(
      fc.array(node, { minLength: 1, maxLength: 4 }),
      async (steps) => {
        await t.reset();
        let [next, expected] = [0, []];
        const status = await run(async ({ charges, dataSource }) => {
          const play = async (step, manager) => {
            if (!step.steps) {
              const amount = next++;
              await sleep(step.pauseMs);
              await (step.viaManager ? manager.save(Charge, { amount }) : charges.save({ amount }));
              return [amount];
            }
            const inner = async (own) => {
              const written = await Promise.all(step.steps.map((child) => play(child, own)));
              return step.fails ? fail() : written.flat();
            };
            return (step.steps.length % 2 ? manager : dataSource)
              .transaction(inner)
              .catch(() => []);
          };
          expected = (
            await Promise.all(steps.map((step) => play(step, dataSource.manager)))
          ).flat();
        });
        expect([status, await amounts()]).toEqual([201, expected.sort((a, b) => a - b)]);
      },
    );
    await fc.assert(property, { seed: 1, numRuns: 80, endOnFailure: true });
  });
});

describe('what fails the whole request, even when the error is caught', () => {
  const locking = (dataSource, pauseMs) =>
    handMade(dataSource, (runner) => increment(runner.manager, pauseMs));

  test.each([
    [
      'parallel hand-made transactions',
      /overlapped/,
      ({ dataSource }) => Promise.allSettled([locking(dataSource), locking(dataSource)]),
    ],
    [
      "a write that slips past a hand-made transaction's row lock",
      /held locks/,
      ({ dataSource, charges }) => {
        const locked = gate();
        const owner = handMade(dataSource, async ({ manager }) => {
          const [row] = await manager.find(Charge, { lock: { mode: 'pessimistic_write' } });
          await locked.pass();
          await manager.update(Charge, row.id, { amount: row.amount + 1 });
        });
        return Promise.allSettled([
          owner,
          locked.reached
            .then(() => charges.increment({ amount: 0 }, 'amount', 1))
            .then(locked.open),
        ]);
      },
    ],
    [
      'parallel row locks outside any inner transaction',
      /same rows/,
      ({ dataSource }) =>
        Promise.allSettled([increment(dataSource.manager), increment(dataSource.manager)]),
    ],
    [
      "a hand-made rollback over a neighbour's write",
      /rolled back over/,
      ({ dataSource, charges }) =>
        handMade(dataSource, () => charges.save({}).then(fail)).catch(swallow),
    ],
    [
      'a hand-made transaction left open',
      /never committed/,
      ({ dataSource }) => dataSource.createQueryRunner().startTransaction(),
    ],
    [
      'a runner released in mid-transaction',
      /mid-transaction/,
      async ({ dataSource }) => {
        const runner = dataSource.createQueryRunner();
        await runner.startTransaction();
        await runner.release();
      },
    ],
    [
      'a rollback with no transaction started',
      /none was started/,
      async ({ dataSource }) => {
        const runner = dataSource.createQueryRunner();
        if (!runner.isTransactionActive) await runner.startTransaction();
        await runner.manager.save(Charge, {});
        await runner.rollbackTransaction().catch(swallow);
      },
    ],
  ])('%s', async (_, reason, misuse) => {
    await t.sql('INSERT INTO charges DEFAULT VALUES');
    const status = await run((tools) =>
      misuse(tools).then(() => tools.charges.save({ amount: 5 })),
    );
    expect([status, await amounts()]).toEqual([500, [0]]);
    expect(logs.join()).toMatch(reason);
    await until(async () => (await t.openTransactions()) === 0);
  });
});
