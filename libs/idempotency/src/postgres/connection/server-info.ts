import type { IsolationLevel } from '../../core/store.js';
import { CHECK_CLIENT, millisecondsOf, secureSql } from './settings.js';
import type { Statement } from './pipeline.js';
import type { Database } from './pg.js';
import type { Pool } from './pool.js';
import { prepared } from './prepared.js';

/** From weakest to strongest. */
const DURABILITY = `'{off,local,remote_write,on,remote_apply}'::text[]`;

export interface ServerInfo {
  isolationLevel: IsolationLevel;
  isPooled: boolean;
  /** The app's own `idle_in_transaction_session_timeout`, or infinity. */
  idleTimeoutMs: number;
  role: string;
  secureSql: string;
  /** Undoes what the app has set that would deny us our tables, or weaken the commit. */
  beforeCommit: Statement;
}

/** Learns what the requests' transactions need to know of the server. */
export async function readServerInfo(pool: Pool, database: Database): Promise<ServerInfo> {
  const connection = await pool.connect();
  const ownProcess = String(connection.client.processID);
  const sql = `SELECT upper(current_setting('default_transaction_isolation')), current_setting('role'),
    current_setting('synchronous_commit'), pg_backend_pid()::text,
    ${millisecondsOf('idle_in_transaction_session_timeout')}::text`;
  const [{ rows }] = await connection
    .sendWithin(30_000, [[sql]])
    .finally(() => connection.release());
  const [level, role, durability, process, idleMs] = rows[0] as string[];
  // Postgres can notice a dead client in mid-statement from version 14, and not on Windows.
  const checksClient = await pool.sendAlone([`SELECT ${CHECK_CLIENT}`]).then(Boolean, () => false);
  return {
    isolationLevel: database.isolationLevel ?? (level as IsolationLevel),
    isPooled: process !== ownProcess,
    idleTimeoutMs: Number(idleMs) || Infinity,
    role,
    secureSql: secureSql(checksClient),
    beforeCommit: [
      prepared(`SELECT set_config('role', $1, true),
         CASE WHEN array_position(${DURABILITY}, current_setting('synchronous_commit'))
           < array_position(${DURABILITY}, $2) THEN set_config('synchronous_commit', $2, true) END
         WHERE current_setting('role') <> $1 OR current_setting('synchronous_commit') <> $2`),
      role,
      durability,
    ],
  };
}
