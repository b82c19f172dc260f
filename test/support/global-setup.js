import { LocalPostgres, queryOnce } from '../../build/libs/local-postgres/src/index.js';
import { startPgBouncer } from '../../build/test/support/pgbouncer.js';

export default async function startServers() {
  const postgres = await LocalPostgres.start({ settings: { max_connections: 400, fsync: 'off' } });
  await requireVersion(postgres, process.env.TEST_POSTGRES_VERSION);
  const pooler = process.env.TEST_PGBOUNCER ? await startPgBouncer(postgres.port) : null;
  globalThis.testServers = pooler ? [pooler, postgres] : [postgres];
  process.env.TEST_DATABASE_URL = (pooler ?? postgres).url;
  process.env.TEST_DIRECT_DATABASE_URL = postgres.url;
}

/** A server on the PATH that cannot be run is passed over, and the tests would pass on another. */
async function requireVersion(postgres, wanted) {
  if (!wanted) return;
  const [{ server_version: found }] = await queryOnce(postgres.url, 'SHOW server_version');
  if (found.startsWith(`${wanted}.`)) return;
  await postgres.stop();
  throw new Error(
    `Postgres ${found} started, not ${wanted}. Put its folder first on the PATH. ` +
      'Under root the server runs as "nobody", who must be able to enter that folder.',
  );
}
