import { LocalPostgres } from '../../build/libs/local-postgres/src/index.js';
import { startPgBouncer } from '../../build/test/support/pgbouncer.js';

export default async function startServers() {
  const postgres = await LocalPostgres.start({ settings: { max_connections: 300, fsync: 'off' } });
  const pooler = process.env.TEST_PGBOUNCER === '1' ? await startPgBouncer(postgres.port) : null;
  globalThis.testServers = pooler ? [pooler, postgres] : [postgres];
  process.env.TEST_DATABASE_URL = (pooler ?? postgres).url;
  process.env.TEST_DIRECT_DATABASE_URL = postgres.url;
}
