import { PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';
import { trigger } from '../support/trigger.js';
import { sleep, until } from '../support/waiting.js';

const ENDS = [
  ['succeeds', 'NULL', 1],
  ['fails', `RAISE 'unbalanced'`, 0],
];

describe.each(PLATFORMS)('an error while a commit is on its way, on %s', (platform) => {
  const t = useApp({ platform });
  afterEach(async () => {
    await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
    await t.sql('DROP FUNCTION IF EXISTS on_insert CASCADE');
  });

  const slowCommits = (end) =>
    t.sql(trigger('charges', `PERFORM pg_sleep(0.2); ${end}`, 'INITIALLY DEFERRED'));

  async function throwInCommit() {
    const sleepers = `pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'`;
    await until(() => t.count(sleepers));
    throw new Error('too late to undo');
  }

  describe.each(ENDS)('and %s: the callbacks share the fate of the rows', (_, end, kept) => {
    test('of an inner transaction that has answered', async () => {
      let callbacks = 0;
      await slowCommits(end);
      t.script.handler = (tools) =>
        tools.dataSource.transaction(async () => {
          await tools.charges.save({});
          tools.idempotency.afterCommit(() => callbacks++);
          tools.response.status(201).send('paid');
          await throwInCommit();
        });
      const { status } = await t.post('/res');
      await sleep(50);
      expect([status, await t.charges(), callbacks]).toEqual([kept ? 201 : 500, kept, kept]);
    });

    test('of a step, which the retry does not run again', async () => {
      let callbacks = 0;
      await slowCommits(end);
      t.script.handler = (tools) =>
        Promise.all([
          tools.idempotency.step('pay', async () => {
            await tools.charges.save({});
            tools.idempotency.afterCommit(() => callbacks++);
          }),
          tools.run === 1 && throwInCommit(),
        ]);
      const key = newKey();
      expect((await t.post('/run', { key })).status).toBeGreaterThanOrEqual(500);
      await t.post('/run', { key });
      await sleep(50);
      expect([await t.charges(), callbacks]).toEqual([kept, kept]);
    });
  });
});
