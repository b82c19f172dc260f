import { randomBytes } from 'node:crypto';
import { queryOnce } from '../../libs/local-postgres/src/index.js';

/** A fresh, empty database. `url` goes through PgBouncer when the run uses one; `directUrl` never. */
export async function createDatabase(options = ''): Promise<{ url: string; directUrl: string }> {
  const { TEST_DATABASE_URL, TEST_DIRECT_DATABASE_URL } = process.env;
  if (!TEST_DATABASE_URL || !TEST_DIRECT_DATABASE_URL) {
    throw new Error('No test server is running: run this through `npm run jest`.');
  }
  const name = `test_${randomBytes(8).toString('hex')}`;
  await queryOnce(TEST_DIRECT_DATABASE_URL, `CREATE DATABASE ${name} ${options}`);
  return {
    url: new URL(name, TEST_DATABASE_URL).href,
    directUrl: new URL(name, TEST_DIRECT_DATABASE_URL).href,
  };
}
