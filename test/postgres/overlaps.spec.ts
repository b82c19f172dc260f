import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { handMade } from '../support/hand-made.js';
import { gate, until } from '../support/waiting.js';
import { fail, increment, swallow, useHandlers } from './inner-transaction-tools.js';

const { t, amounts, run } = useHandlers();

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
      "an upsert that slips past a hand-made transaction's row lock",
      /held locks/,
      ({ dataSource, charges }) =>
        handMade(dataSource, async ({ manager }) => {
          await manager.find(Charge, { lock: { mode: 'pessimistic_write' } });
          await charges.upsert({ reference: 'a', amount: 1 }, ['reference']);
          await manager.upsert(Charge, { reference: 'a', amount: 2 }, ['reference']);
        }).catch(swallow),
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
