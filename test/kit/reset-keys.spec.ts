import { resetKeys } from 'nestjs-idempotency-keys/testing';
import { inOneTransaction, startAfresh } from '../../docs/snippets/database-tests.js';
import { Charge } from '../support/charge.entity.js';
import { closeApps, oneApp } from '../support/suite.js';

describe("an app's tests on a database", () => {
  afterEach(closeApps);
  const pay = async (t) => {
    const { status, replayed } = await t.post('/run', { key: 'k' });
    return [status, replayed, await t.dataSource.manager.count(Charge)];
  };
  const inSteps = ({ idempotency, charges }) => idempotency.step('a', () => charges.save({}));

  test('after a truncation, a key runs again only once the keys are reset', async () => {
    const t = await oneApp();
    await pay(t);
    await t.sql('TRUNCATE charges');
    expect(await pay(t)).toEqual([201, true, 0]);
    await resetKeys(t.app);
    expect(await pay(t)).toEqual([201, false, 1]);
  });

  test('an unfinished operation is reset too', async () => {
    const t = await oneApp();
    t.script.handler = (context) => inSteps(context).then(() => Promise.reject(new Error('Down')));
    await pay(t);
    await resetKeys(t.app);
    expect([await t.records(), await t.count('idempotency_steps')]).toEqual([0, 0]);
  });

  test('the tables that synchronize(true) has dropped come back', async () => {
    const t = await oneApp();
    t.script.handler = inSteps;
    for (let round = 0; round < 2; round++) {
      expect([await pay(t), await pay(t)]).toEqual([
        [201, false, 1],
        [201, true, 1],
      ]);
      await startAfresh(t.app, t.dataSource);
    }
  });

  test('a test that is wrapped in a transaction works on MemoryStore', async () => {
    const t = await oneApp({ module: inOneTransaction });
    for (let round = 0; round < 2; round++) {
      // As typeorm-transactional-tests does: everything gets one runner, which is never released.
      const runner = t.dataSource.createQueryRunner();
      await runner.startTransaction();
      runner.release = async () => {};
      t.dataSource.createQueryRunner = () => runner;
      const answers = [await pay(t), await pay(t)];
      await runner.rollbackTransaction();
      delete t.dataSource.createQueryRunner;
      delete runner.release;
      await Promise.all([runner.release(), resetKeys(t.app)]);
      // Checked last, since an open transaction would keep the app from closing.
      expect(answers).toEqual([
        [201, false, 1],
        [201, true, 1],
      ]);
    }
    expect(await t.charges()).toBe(0);
  });
});
