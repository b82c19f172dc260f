import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { createDatabase } from '../support/database.js';
import { startCurrent, startReleased } from '../support/released.js';
import { CREATE_CHARGES, formatTests, readFixture } from './side-by-side.suite.js';

const { answers, rows } = readFixture().postgres;

const apps = {};

beforeAll(async () => {
  const database = await createDatabase();
  const sql = (text, values) => queryOnce(database.directUrl, text, values);
  const settings = { database, options: { waitMs: 200 } };
  // As in an upgrade, the release has made the table and filled it before the new code starts.
  apps.released = await startReleased(settings);
  await sql(CREATE_CHARGES);
  for (const row of rows) {
    const insert = 'INSERT INTO idempotency_keys VALUES ($1, $2, $3, $4, $5, $6, $7, $8)';
    await sql(insert, Object.values(row));
  }
  apps.current = await startCurrent(settings);
  apps.forget = (key) => sql('DELETE FROM idempotency_keys WHERE key = $1', [key]);
});

afterAll(() => Promise.all([apps.released?.stop(), apps.current?.stop()]));

formatTests(apps, answers);
