import { closeApps, oneApp } from '../support/suite.js';

afterEach(closeApps);
const start = () => oneApp({ typeorm: { poolSize: 1 } });
const lookups = (t) =>
  t.dataSource.query(
    `SELECT prepare_time::text FROM pg_prepared_statements WHERE statement LIKE 'SELECT%idempotency_keys%'`,
  );
async function post(t, times) {
  for (let i = 0; i < times; i++) expect((await t.post('/run')).status).toBe(201);
}

if (process.env.TEST_PGBOUNCER) {
  test('behind a pooler, nothing is prepared', async () => {
    const t = await start();
    await post(t, 3);
    expect(await lookups(t)).toEqual([]);
  });
} else {
  test('a statement is prepared once, and again before its plan is old', async () => {
    const t = await start();
    await post(t, 2);
    const first = await lookups(t);
    await post(t, 5);
    expect([first.length, await lookups(t)]).toEqual([1, first]);
    await post(t, 100);
    expect(await lookups(t)).not.toEqual(first);
  });

  test('DISCARD ALL between requests goes unnoticed', async () => {
    const t = await start();
    for (let i = 0; i < 3; i++) {
      await post(t, 2);
      await t.dataSource.query('DISCARD ALL');
    }
    expect([await t.charges(), await t.records()]).toEqual([6, 6]);
  });

  test('DEALLOCATE ALL in a handler: 503, and the retry charges once', async () => {
    const t = await start();
    await post(t, 2);
    t.script.handler = ({ charges }) =>
      charges.query('DEALLOCATE ALL').then(() => charges.save({}));
    expect((await t.post('/run', { key: 'k' })).status).toBe(503);
    expect([(await t.post('/run', { key: 'k' })).status, await t.charges()]).toEqual([201, 3]);
  });
}
