import { closeApps, oneApp } from '../support/suite.js';
import { until } from '../support/waiting.js';

afterEach(closeApps);
const start = () => oneApp({ typeorm: { poolSize: 1 } });
const inserts = (t) =>
  t.dataSource.query(
    `SELECT prepare_time::text FROM pg_prepared_statements WHERE statement LIKE 'INSERT%idempotency_keys%'`,
  );
async function post(t, times) {
  for (let i = 0; i < times; i++) expect((await t.post('/run')).status).toBe(201);
}

if (process.env.TEST_PGBOUNCER) {
  test('behind a pooler, nothing is prepared', async () => {
    const t = await start();
    await post(t, 3);
    expect(await inserts(t)).toEqual([]);
  });
} else {
  test('a statement is prepared once', async () => {
    const t = await start();
    await post(t, 2);
    const first = await inserts(t);
    await post(t, 5);
    expect([first.length, await inserts(t)]).toEqual([1, first]);
  });

  test.each(['keys', 'steps'])('a plan made for an empty table of %s scans none', async (name) => {
    const t = await start();
    if (name === 'steps') t.script.handler = () => t.idempotency.step('only', () => ({}));
    await t.sql(`ANALYZE idempotency_${name}`);
    await post(t, 20);
    const observer = await oneApp({ database: t.database });
    await t.close();
    const scans = await until(async () => {
      const [row] = await observer.sql(
        `SELECT idx_scan, seq_tup_read FROM pg_stat_user_tables WHERE relname = 'idempotency_${name}'`,
      );
      return Number(row.idx_scan) + Number(row.seq_tup_read) >= 20 && row;
    });
    expect(scans.seq_tup_read).toBe('0');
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
