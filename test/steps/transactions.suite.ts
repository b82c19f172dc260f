import { gate, until } from '../support/waiting.js';
import { checkout, failOnceAt, fakeProcessor, stepsNamed } from './checkout.js';
import { errorOf } from './misuse.suite.js';

export function transactions(t) {
  const busyConnections = () => {
    const { totalCount, idleCount } = t.dataSource.driver.master;
    return totalCount - idleCount;
  };

  test("during a call, a webhook finds the order and the step's start, and no connection is held", async () => {
    let seen;
    t.script.handler = checkout(fakeProcessor(), async (point, charge) => {
      if (point !== 'charged') return;
      const busy = busyConnections();
      seen = [
        busy,
        await t.count('charges WHERE id = $1', [charge.order]),
        await t.count(`idempotency_steps`),
      ];
    });
    await t.post('/run');
    expect(seen).toEqual([0, 1, 2]);
  });

  test('payments on one wallet make their calls at once, since a row lock ends with its step', async () => {
    const [{ id }] = await t.sql('INSERT INTO charges (amount) VALUES (100) RETURNING id');
    const [held, answers] = [gate(), []];
    let calls = 0;
    t.script.handler = async ({ idempotency, charges }) => {
      await idempotency.step('reserve', () => charges.decrement({ id }, 'amount', 10));
      await idempotency.step('charge', () => (calls++, held.pass()));
    };
    while (answers.length < 4) {
      answers.push(t.post('/run'));
      await until(() => calls === answers.length);
    }
    expect(await t.sql('SELECT amount FROM charges FOR UPDATE NOWAIT')).toEqual([{ amount: 60 }]);
    held.open();
    expect((await Promise.all(answers)).map(({ status }) => status)).toEqual([201, 201, 201, 201]);
  });

  test.each([
    ['ordered', []],
    ['booked', [{ reference: null }]],
  ])('a throw when %s undoes what followed the last finished step', async (point, rows) => {
    t.script.handler = checkout(fakeProcessor(), failOnceAt(point));
    await t.post('/run');
    expect(await t.sql('SELECT reference FROM charges')).toEqual(rows);
  });

  test('a step whose throw is caught is undone, and what the handler writes next commits', async () => {
    t.script.handler = async ({ idempotency, charges }) => {
      const work = () => charges.save({ amount: 1 }).then(() => Promise.reject(new Error('No')));
      await idempotency.step('a', work).catch(() => charges.save({ amount: 2 }));
    };
    expect((await t.post('/run')).status).toBe(201);
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 2 }]);
  });

  test('a step whose commit is refused is not finished, and leaves no write', async () => {
    await t.sql('CREATE TABLE seats (n int UNIQUE INITIALLY DEFERRED)');
    t.script.handler = ({ idempotency, charges, run }) =>
      idempotency.step('a', () => charges.query(`INSERT INTO seats VALUES (1), (${run})`));
    expect((await t.post('/run', { key: t.key })).status).toBe(500);
    expect(await t.count('seats')).toBe(0);
    expect([(await t.post('/run', { key: t.key })).status, await t.count('seats')]).toEqual([
      201, 2,
    ]);
  });

  test.each([
    ['a write', ({ charges }) => charges.save({})],
    ['a row lock', ({ charges }) => charges.query('SELECT FROM charges FOR UPDATE')],
    [
      'a write that looks like a read',
      ({ charges }) => charges.query('WITH w AS (DELETE FROM charges) SELECT 1'),
    ],
    ['an advisory lock', ({ charges }) => charges.query('SELECT pg_advisory_xact_lock(7)')],
    ['a function that writes', ({ charges }) => charges.query('SELECT lo_create(0)')],
    [
      'a write that is not awaited',
      ({ charges }) => void charges.query('DELETE FROM charges').catch(() => {}),
    ],
    [
      'a write between steps',
      ({ step, charges }) => step('first', () => {}).then(() => charges.save({})),
    ],
    ['a nested run()', ({ idempotency }) => idempotency.run({ clientId: 'c', key: 'k' }, () => {})],
  ])('a step after %s is refused, and the write undone', async (_, before) => {
    await t.sql('INSERT INTO charges DEFAULT VALUES');
    const handler = async (context) => {
      await before(context);
      await context.step('a', context.work);
    };
    expect([await errorOf(t, handler), await t.charges()]).toEqual([
      expect.stringMatching(/into a step|inside a step/),
      1,
    ]);
  });

  test('a write before a finished step is refused on a retry too', async () => {
    t.script.handler = stepsNamed(['a'], { fails: true });
    await t.post('/run', { key: t.key });
    t.script.handler = (context) =>
      context.charges.save({}).then(() => stepsNamed(['a', 'b'])(context));
    expect([(await t.post('/run', { key: t.key })).status, await t.charges()]).toEqual([500, 0]);
  });

  test('a step inside an inner transaction is refused', async () => {
    const handler = ({ dataSource, step, work }) => dataSource.transaction(() => step('a', work));
    expect(await errorOf(t, handler)).toMatch(/transaction/);
  });

  test('a step in outsideTransaction() is refused', async () => {
    const handler = ({ idempotency, step, work }) =>
      idempotency.outsideTransaction(() => step('a', work));
    expect(await errorOf(t, handler)).toMatch(/outsideTransaction/);
  });

  test('a call that the handler has stopped waiting for keeps the key, so recover does not overtake it', async () => {
    const [held, events] = [gate(), []];
    t.script.handler = async ({ idempotency, run }) => {
      const call = () => held.pass().then(() => void events.push('call ended'));
      const step = idempotency.step('send', call, { recover: () => void events.push('recover') });
      if (run > 1) return step;
      await Promise.race([step, held.reached]);
      throw new Error('Too slow');
    };
    expect((await t.post('/run', { key: t.key })).status).toBe(500);
    expect(await t.idempotency.find({ clientId: 'alice', key: t.key })).toMatchObject({
      state: 'in_flight',
    });
    const retry = t.post('/run', { key: t.key });
    held.open();
    expect([(await retry).status, events]).toEqual([201, ['call ended', 'recover']]);
  });

  test('operations that share no row never fail each other', async () => {
    t.script.handler = async ({ idempotency, charges }) => {
      for (const name of ['a', 'b']) await idempotency.step(name, () => charges.insert({}));
      await charges.insert({});
    };
    const answers = await Promise.all(Array.from({ length: 20 }, () => t.post('/run')));
    expect([new Set(answers.map(({ status }) => status)), await t.charges()]).toEqual([
      new Set([201]),
      60,
    ]);
  });

  test('a large result is stored and resumed', async () => {
    t.script.handler = async ({ idempotency, run }) => {
      const text = await idempotency.step('a', () => `${run}`.repeat(200_000));
      if (run === 1) throw new Error('A passing fault');
      return text;
    };
    await t.post('/run', { key: t.key });
    expect((await t.post('/run', { key: t.key })).text).toBe('1'.repeat(200_000));
  });

  test('a step that leaves a transaction open does not commit half of it', async () => {
    t.script.handler = ({ idempotency, dataSource }) =>
      idempotency.step('a', async () => {
        const runner = dataSource.createQueryRunner();
        await runner.startTransaction();
        await runner.query('INSERT INTO charges DEFAULT VALUES');
      });
    expect([(await t.post('/run')).status, await t.charges()]).toEqual([500, 0]);
  });

  test('reads before a step, and transactions and run() inside one, are allowed', async () => {
    let busy;
    t.script.handler = async ({ idempotency, dataSource, charges }) => {
      await charges.count();
      await idempotency.step('call', () => void (busy = busyConnections()));
      await idempotency.step('a', () =>
        dataSource.transaction((manager) => manager.save('charges', {})),
      );
      await idempotency.step('b', () =>
        idempotency.run({ clientId: 'c', key: 'k' }, () => charges.save({})),
      );
      throw new Error('A passing fault');
    };
    await t.post('/run');
    expect([busy, await t.charges()]).toEqual([0, 2]);
    expect(await t.idempotency.find({ clientId: 'c', key: 'k' })).toMatchObject({
      state: 'finished',
    });
  });

  test("a tenant's setting and the isolation level hold in every step", async () => {
    const read = `SELECT current_setting('app.tenant', true) AS tenant, current_setting('transaction_isolation') AS level`;
    t.script.handler = async ({ idempotency, dataSource }) => {
      await dataSource.query(`SELECT set_config('app.tenant', 't1', true)`);
      const settings = async () => (await dataSource.query(read))[0];
      return [
        await settings(),
        await idempotency.step('a', settings),
        await idempotency.step('b', settings),
        await settings(),
      ];
    };
    const { json } = await t.post('/run');
    expect(json).toEqual(Array(4).fill({ tenant: 't1', level: json[0].level }));
  });

  test('an operation that has finished leaves one row and no lock', async () => {
    t.script.handler = checkout(fakeProcessor(), failOnceAt('charged'));
    await t.post('/run', { key: t.key });
    await t.post('/run', { key: t.key });
    expect([await t.records(), await t.count('idempotency_steps')]).toEqual([1, 0]);
    await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
  });
}
