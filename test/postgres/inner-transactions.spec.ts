import fc from 'fast-check';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { handMade } from '../support/hand-made.js';
import { useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const t = useApp({ route: { timeoutMs: 5_000 } });
const fail = () => Promise.reject(new Error('on purpose'));
const swallow = () => {};
const amounts = async () =>
  (await t.sql('SELECT amount FROM charges ORDER BY 1')).map((row) => row.amount);

async function run(handler, path = '/run') {
  t.script.handler = async (tools) => void (await handler(tools));
  return (await t.post(path)).status;
}

async function increment(manager) {
  const [row] = await manager.find(Charge, { lock: { mode: 'pessimistic_write' } });
  await sleep(5);
  await manager.update(Charge, row.id, { amount: row.amount + 1 });
}

describe('what works', () => {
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

  test("a read that fails in a hand-made transaction leaves a neighbour's savepoint", async () => {
    const [begun, marked, failed] = [gate(), gate(), gate()];
    const status = await run(async ({ charges, dataSource }) => {
      const neighbour = begun.reached.then(() =>
        dataSource.transaction(async (manager) => {
          await manager.query('SAVEPOINT mine');
          await marked.pass();
          await manager.query('ROLLBACK TO SAVEPOINT mine');
        }),
      );
      const reader = handMade(dataSource, async (runner) => {
        await runner.query('SELECT 1');
        void begun.pass();
        await marked.reached;
        await runner.query('SELECT 1 / 0').catch(failed.pass);
      });
      await failed.reached;
      marked.open();
      await neighbour;
      failed.open();
      await reader;
      await charges.save({ amount: 1 });
    });
    expect([status, await amounts()]).toEqual([201, [1]]);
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

  test('an unawaited save() that is under way is whole or nothing', async () => {
    const rows = (prefix) => Array.from({ length: 200 }, (_, i) => ({ reference: prefix + i }));
    const saveUnawaited = (entities) =>
      run(async ({ charges }) => {
        void charges.save(entities, { chunk: 1 }).catch(swallow);
        await until(() => entities[0].id);
      });
    await saveUnawaited([...rows('a'), { reference: 'a0' }]);
    await sleep(300);
    expect(await t.charges()).toBe(0);
    expect(await saveUnawaited(rows('b'))).toBe(201);
    expect(await t.charges()).toBe(200);
  });

  test('an @Res() answer does not wait for a transaction() that follows it', async () => {
    const held = gate();
    const status = await run(async ({ charges, dataSource, response }) => {
      await dataSource.transaction(() => charges.save({ amount: 1 }));
      response.status(202).send('accepted');
      await dataSource.transaction((manager) =>
        manager.save(Charge, { amount: 2 }).then(held.pass),
      );
    }, '/res');
    await held.reached;
    expect([status, await amounts()]).toEqual([202, [1]]);
    held.open();
    await until(async () => (await t.charges()) === 2);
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
  const locking = (dataSource) => handMade(dataSource, (runner) => increment(runner.manager));

  test.each([
    [
      'parallel hand-made transactions',
      /overlapped/,
      ({ dataSource }) => Promise.allSettled([locking(dataSource), locking(dataSource)]),
    ],
    [
      "a read of a neighbour's write that is then rolled back",
      /the other had read/,
      ({ dataSource, charges }) => {
        const written = gate();
        return Promise.allSettled([
          dataSource.transaction(() =>
            charges.save({ amount: 1000 }).then(written.pass).then(fail),
          ),
          written.reached.then(() => charges.sum('amount')).then(written.open),
        ]);
      },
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
