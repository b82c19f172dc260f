import { rm, writeFile } from 'node:fs/promises';
import { delimiter, join } from 'node:path';
import {
  freePort,
  queryOnce,
  ServerProcess,
  serverUser,
  temporaryFolder,
} from '../../libs/local-postgres/src/index.js';

/** A private PgBouncer in transaction mode, in front of every database of a local Postgres. */
export async function startPgBouncer(postgresPort: number, serverConnections = 60) {
  const port = await freePort();
  const folder = await temporaryFolder();
  await writeFile(join(folder, 'users.txt'), '"postgres" ""\n');
  await writeFile(
    join(folder, 'pgbouncer.ini'),
    `[databases]
* = host=127.0.0.1 port=${postgresPort} auth_user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = ${port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
; Lets in the roles that tests create.
auth_query = SELECT usename, ''::text FROM pg_user WHERE usename = $1
pool_mode = transaction
default_pool_size = ${serverConnections}
max_client_conn = 800
; Every test file has a database of its own: give finished ones' connections back.
server_idle_timeout = 3
log_connections = 0
log_disconnections = 0
`,
  );
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`;
  const server = await new ServerProcess('pgbouncer', ['pgbouncer.ini'], {
    ...serverUser,
    cwd: folder,
    // Debian installs it outside an ordinary user's PATH.
    env: { PATH: `${process.env.PATH}${delimiter}/usr/sbin` },
  }).ready(() => queryOnce(url, 'SELECT 1'));

  return {
    url,
    async stop() {
      await server.abort();
      await rm(folder, { recursive: true });
    },
  };
}
