import { Injectable } from '@nestjs/common';
import { EventEmitter2, EventEmitterModule, OnEvent } from '@nestjs/event-emitter';
import { Charge } from '../support/charge.entity.js';
import { until } from '../support/waiting.js';
import { causeOf, fail, swallow, useBothWays } from './both-ways.js';
import { Line, Order, orderOf } from './shop.entities.js';

@Injectable()
class Rewards {
  // Nest logs a listener's error and goes on.
  @OnEvent('paid') welcome(charges) {
    return charges.insert({ reference: 'welcome' });
  }
}

const { t, decorated, same, refused, subscribe } = useBothWays({
  imports: [EventEmitterModule.forRoot()],
  providers: [Rewards],
});
const taken = { setUp: `INSERT INTO charges (reference) VALUES ('welcome')` };

// A request's first statement has nothing to protect, so each case also runs after a write.
describe.each([
  ['first', async () => {}],
  ['after a write', ({ accounts }) => accounts.update('a', { balance: 1 })],
])('what fails undoes only itself: %s', (_, before) => {
  const sameAfter = (handler, options) =>
    same((tools) => before(tools).then(() => handler(tools)), options);

  test.each(['save', 'insert'])('%s(), or else fetch', async (method) => {
    const { result } = await sameAfter(
      ({ charges }) =>
        charges[method]({ reference: 'welcome' }).catch(async (error) => [
          error.code,
          await charges.findOneBy({ reference: 'welcome' }),
        ]),
      taken,
    );
    expect(result).toEqual(['23505', { id: 1, amount: 0, reference: 'welcome' }]);
  });

  test.each(['emit', 'emitAsync'])('a best-effort listener, by %s()', async (emit) => {
    const { charges } = await sameAfter(async ({ charges }) => {
      await t.app.get(EventEmitter2)[emit]('paid', charges);
      await charges.save({ reference: 'paid' });
    }, taken);
    expect(charges).toEqual(['paid', 'welcome']);
  });

  test('a value that the driver cannot send', async () => {
    const { result } = await sameAfter(async ({ dataSource, charges }) => [
      await dataSource.query('SELECT $1::json', [{ big: 1n }]).catch(causeOf),
      await charges.save({}),
    ]);
    expect(result).toMatchObject([expect.stringContaining('BigInt'), { id: 1 }]);
  });

  test('a read, and a text of several statements', async () => {
    const { result, charges } = await sameAfter(async ({ dataSource, charges }) => [
      await dataSource.query('SELECT $1::uuid', ['no uuid']).catch(causeOf),
      await dataSource.query('INSERT INTO charges DEFAULT VALUES; SELECT 1 / 0').catch(causeOf),
      await charges.count(),
    ]);
    expect([result, charges]).toEqual([['22P02', '22012', 0], []]);
  });

  test.each([
    ['a transformer', 'unknown'],
    ['a subscriber', 'banned'],
    ['the database', null],
  ])('a cascading save() whose child fails in %s', async (_, product) => {
    subscribe({
      listenTo: () => Line,
      afterInsert: ({ entity }) => entity.product === 'banned' && fail(),
    });
    const { orders, lines } = await sameAfter(async ({ orders }) => {
      await orders.save(orderOf('bad', 'tea', product)).catch(swallow);
      await orders.save(orderOf('good', 'cup'));
    });
    expect([orders, lines]).toEqual([['good new'], ['good cup']]);
  });

  test.each(['remove', 'softRemove'])('a %s() that a subscriber stops', async (method) => {
    subscribe({ afterRemove: fail, afterSoftRemove: fail });
    const { orders } = await sameAfter(({ orders }) => orders[method]({ id: 'o' }).catch(causeOf), {
      setUp: `INSERT INTO orders (id, version) VALUES ('o', 1)`,
    });
    expect(orders).toEqual(['o new']);
  });

  test('one of several parallel save() calls', async () => {
    const { orders } = await sameAfter(({ orders }) =>
      Promise.allSettled(
        ['tea', 'unknown', 'cup', null].map((product) =>
          orders.save(orderOf(`${product}`, product)).then(swallow),
        ),
      ).then((ends) => ends.map(({ status }) => status)),
    );
    expect(orders).toEqual(['cup new', 'tea new']);
  });
});

describe('when the cheap savepoints are used up', () => {
  const writeOften = async (charges, times) => {
    for (let amount = 1; amount <= times; amount++) await charges.save({ amount });
  };

  test('writes go on, and no more than 64 savepoints have written', async () => {
    const { charges } = await decorated(({ charges }) => writeOften(charges, 150));
    const [{ writers }] = await t.sql(
      'SELECT count(DISTINCT xmin::text)::int writers FROM charges',
    );
    expect([charges.length, writers <= 64]).toEqual([150, true]);
  });

  test.each([
    ['statement', ({ charges }) => charges.insert({ amount: null })],
    ['cascading save()', ({ orders }) => orders.save(orderOf('o', 'unknown'))],
  ])('a failed %s fails the request, though it is caught', (_, failing) =>
    refused(async (tools) => {
      await writeOften(tools.charges, 70);
      await failing(tools).catch(swallow);
    }, /savepoints/),
  );

  test('so does that of a plain repository inside a transaction()', () =>
    refused(async ({ charges, dataSource }) => {
      await writeOften(charges, 70);
      const work = () => charges.save({}).then(() => charges.insert({ amount: null }));
      await dataSource.transaction(work).catch(swallow);
    }, /savepoints/));

  test('a transaction() still keeps its own fate', async () => {
    const { charges } = await same(async ({ charges, dataSource }) => {
      await writeOften(charges, 70);
      await dataSource.transaction((m) => m.insert(Charge, { amount: null })).catch(swallow);
    });
    expect(charges).toHaveLength(70);
  });

  test('reads and failures use none up', async () => {
    const { charges } = await same(async ({ charges }) => {
      await writeOften(charges, 2);
      for (let i = 0; i < 70; i++) {
        await charges.count();
        await charges.insert({ amount: null }).catch(swallow);
      }
    });
    expect(charges).toEqual(['1', '2']);
  });
});

describe('commit subscribers', () => {
  test.each([
    ['save(row, { data })', ({ orders }, id) => orders.save({ id }, { data: { events: [id] } })],
    [
      "a transaction's runner",
      ({ dataSource }, id) =>
        dataSource.transaction((manager) => {
          manager.queryRunner.data.events = [id];
          return manager.save(Order, { id });
        }),
    ],
  ])('get the data of each %s', async (_, save) => {
    const published = [];
    subscribe({
      afterTransactionCommit: ({ queryRunner }) => published.push(queryRunner.data.events),
    });
    const settled = async () => {
      await until(() => published.length >= 2);
      expect(published.splice(0)).toEqual([['one'], ['two']]);
    };
    await same((tools) => save(tools, 'one').then(() => save(tools, 'two').then(swallow)), {
      settled,
    });
  });

  test('get the data of each save() on one runner, and none of a save() that failed', async () => {
    const heard = [];
    subscribe({
      afterTransactionCommit: ({ queryRunner }) => heard.push(`commit ${queryRunner.data.id}`),
      afterTransactionRollback: ({ queryRunner }) => heard.push(`undo ${queryRunner.data.id}`),
    });
    const settled = async () => {
      await until(() => heard.length >= 3);
      expect(heard.splice(0).sort()).toEqual(['commit cup', 'commit tea', 'undo unknown']);
    };
    const saveThree = async ({ dataSource }) => {
      const runner = dataSource.createQueryRunner();
      for (const id of ['tea', 'unknown', 'cup']) {
        await runner.manager.save(Order, orderOf(id, id), { data: { id } }).catch(swallow);
      }
      await runner.release();
    };
    await same(saveThree, { settled });
  });
});
