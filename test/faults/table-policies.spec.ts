import { randomBytes } from 'node:crypto';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { createDatabase } from '../support/database.js';
import { closeApps, oneApp } from '../support/suite.js';

afterEach(closeApps);

describe('row-level security', () => {
  async function asRestrictedRole() {
    const [owner, role] = [await oneApp(), `app_${randomBytes(6).toString('hex')}`];
    await owner.sql(`CREATE ROLE ${role} LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO ${role};
        GRANT ALL ON charges_id_seq TO ${role}`);
    const url = Object.assign(new URL(owner.database.url), { username: role }).href;
    return { owner, start: () => oneApp({ database: { ...owner.database, url } }) };
  }

  test.each(['idempotency_keys', 'idempotency_steps'])('on %s stops the start', async (table) => {
    const { owner, start } = await asRestrictedRole();
    await owner.sql(`ALTER TABLE ${table} ENABLE ROW LEVEL SECURITY`);
    await expect(start()).rejects.toThrow(`${table} DISABLE ROW LEVEL SECURITY`);
    // It hides nothing from the owner.
    expect((await (await oneApp({ database: owner.database })).post('/run')).status).toBe(201);
  });

  test('that is enabled later runs no handler again', async () => {
    const { owner, start } = await asRestrictedRole();
    const t = await start();
    await t.post('/run', { key: 'paid' });
    await owner.sql('ALTER TABLE idempotency_keys ENABLE ROW LEVEL SECURITY');
    expect([(await t.post('/run', { key: 'paid' })).status, t.script.runs]).toEqual([503, 1]);
  });
});

test('no table is created where a publication would cover it', async () => {
  const database = await createDatabase();
  const sql = (text) => queryOnce(database.directUrl, text);
  const start = () => oneApp({ database, typeorm: { synchronize: true } });
  await sql('CREATE PUBLICATION everything FOR ALL TABLES');
  await expect(start()).rejects.toThrow(/publication.*CreateIdempotencyKeys/);
  expect(await sql(`SELECT FROM pg_tables WHERE tablename LIKE 'idempotency%'`)).toEqual([]);

  await sql('DROP PUBLICATION everything; CREATE PUBLICATION chosen FOR TABLE charges');
  await (await start()).close();
  await sql('CREATE PUBLICATION everything FOR ALL TABLES');
  expect((await (await start()).post('/run')).status).toBe(201);
});
