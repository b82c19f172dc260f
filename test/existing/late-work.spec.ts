import { ForbiddenException } from '@nestjs/common';
import { CommandBus, CommandHandler, CqrsModule, EventBus, EventsHandler } from '@nestjs/cqrs';
import { OrderPlaced, placeOrder, PlaceOrder } from '../../docs/snippets/existing-code.js';
import { logs } from '../support/app.js';
import { handMade } from '../support/hand-made.js';
import { gate, sleep, until } from '../support/waiting.js';
import { fail, swallow, useBothWays } from './both-ways.js';
import { orderOf } from './shop.entities.js';

class Paid {}
let onPaid;

@CommandHandler(PlaceOrder)
class Orders {
  execute = ({ amount }) => t.dataSource.manager.save('charges', { amount });
}

@EventsHandler(Paid, OrderPlaced)
class Rewards {
  handle = () => onPaid();
}

const { t, rows, decorated } = useBothWays({
  imports: [CqrsModule.forRoot()],
  providers: [Orders, Rewards],
});
const decline = () => Promise.reject(new ForbiddenException());

/** Declines a request, and then lets `work` go on in that request's async context. */
async function afterDecline(work, before = swallow) {
  const answered = gate();
  let result;
  const { status } = await decorated(async (tools) => {
    await before(tools);
    result = answered.pass().then(() => work(tools));
    await decline();
  });
  expect(status).toBe(403);
  answered.open();
  return result.finally(() => until(async () => (await t.openTransactions()) === 0));
}

describe('what a failed handler leaves behind', () => {
  test('reads, with no warning, so that a memoised promise serves other requests', async () => {
    expect(await afterDecline(({ accounts }) => accounts.count())).toBe(2);
    expect(logs.join()).not.toContain('left behind');
  });

  test('writes, sees its own writes, and is rolled back with a warning', async () => {
    const hooks = [];
    const seen = await afterDecline(async ({ orders, dataSource, idempotency }) => {
      await orders.save(orderOf('late', 'tea'));
      await handMade(dataSource, (runner) =>
        runner.query(`INSERT INTO lines (product, "orderId") VALUES ('cup', 'late')`),
      );
      await dataSource.transaction(async () => idempotency.afterCommit(() => hooks.push('sent')));
      return dataSource.manager.count('lines');
    });
    expect({ seen, hooks, ...(await rows()) }).toMatchObject({
      seen: 2,
      hooks: [],
      orders: [],
      lines: [],
    });
    expect(logs.join()).toContain('left behind was rolled back');
  });

  test("has the request's settings", async () => {
    const choose = ({ dataSource }) => dataSource.query(`SET LOCAL app.tenant = 'a'`);
    const read = ({ dataSource }) =>
      dataSource.query(`SELECT current_setting('app.tenant', true) AS tenant`);
    expect(await afterDecline(read, choose)).toEqual([{ tenant: 'a' }]);
  });

  test('keeps what it writes in outsideTransaction()', async () => {
    await afterDecline(({ charges, idempotency }) =>
      idempotency.outsideTransaction(() => charges.save({ amount: 1 })),
    );
    expect((await rows()).charges).toEqual(['1']);
  });

  test('is sent once if it was running, and holds up no answer', async () => {
    const blocker = await t.dataSource.driver.master.connect();
    await blocker.query('BEGIN; SELECT pg_advisory_xact_lock(5)');
    let running;
    const { status } = await decorated(async ({ dataSource }) => {
      running = dataSource.query(`SELECT nextval('lines_id_seq')::int, pg_advisory_xact_lock(5)`);
      await until(() => t.count(`pg_locks WHERE objid = 5 AND NOT granted`));
      await decline();
    });
    await blocker.query('COMMIT').finally(() => blocker.release());
    expect([status, (await running)[0].nextval]).toEqual([403, 1]);
    await until(async () => (await t.openTransactions()) === 0);
  });

  test("cannot lend its undone transaction to the request's living code", async () => {
    const { result } = await decorated(async ({ dataSource, idempotency }) => {
      const runner = dataSource.createQueryRunner();
      await idempotency
        .run({ consumer: 'c', key: 1 }, () => runner.startTransaction().then(fail))
        .catch(swallow);
      return runner.query('INSERT INTO charges DEFAULT VALUES').catch((error) => error.message);
    });
    expect(result).toContain('was rolled back');
  });
});

test("the manual's command shares the request's fate, and its event follows the commit", async () => {
  const seen = [];
  onPaid = async () => seen.push(await t.charges());
  const place = ({ idempotency }) =>
    placeOrder(5, idempotency, t.app.get(CommandBus), t.app.get(EventBus));
  expect((await decorated((tools) => place(tools).then(decline))).charges).toEqual([]);
  await decorated(place, { settled: () => until(() => seen.length) });
  expect(seen).toEqual([1]);
});

describe('what a step leaves behind', () => {
  test.each([
    ['finished runs on the pool, whatever becomes of the next', swallow, ['reward']],
    ['failed is rolled back', fail, []],
  ])('that has %s', async (_, end, kept) => {
    const written = gate();
    const { charges } = await decorated(async ({ idempotency, charges }) => {
      onPaid = () =>
        sleep(50)
          .then(() => charges.save({ reference: 'reward' }))
          .then(written.pass);
      const publish = () => (t.app.get(EventBus).publish(new Paid()), end());
      const isFinished = await idempotency.step('pay', publish).then(() => true, swallow);
      if (isFinished) await idempotency.step('ship', () => written.reached.then(fail));
      await written.reached;
    });
    written.open();
    expect(charges).toEqual(kept);
  });

  test('is not lost while the step commits', async () => {
    let writing;
    await decorated(async ({ idempotency, charges }) => {
      const insertMany = async () => {
        for (let amount = 1; amount <= 20; amount++) await charges.insert({ amount });
      };
      await idempotency.step('pay', () => void (writing = insertMany()));
      await idempotency.step('ship', () => writing.then(fail));
    });
    expect(await t.charges()).toBe(20);
  });
});
