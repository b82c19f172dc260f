import { messageOf } from '../../core/exception.js';
import type { IsolationLevel } from '../../core/store.js';
import { SCHEMA_LOCK } from '../locks/lock-id.js';
import { CHECK_CLIENT, millisecondsOf, secureSql } from '../locks/lock-statements.js';
import { createTableSql, quoted, tableName, type TableShape } from '../tables/migration.js';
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
  const lease = await pool.connect();
  const ownProcess = String(lease.client.processID);
  const sql = `SELECT upper(current_setting('default_transaction_isolation')), current_setting('role'),
    current_setting('synchronous_commit'), pg_backend_pid()::text,
    ${millisecondsOf('idle_in_transaction_session_timeout')}::text`;
  const [{ rows }] = await lease.sendWithin(30_000, [[sql]]).finally(() => lease.release());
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
           < array_position(${DURABILITY}, $2) THEN set_config('synchronous_commit', $2, true) END`),
      role,
      durability,
    ],
  };
}

/** Creates the table if it is missing. Its name is qualified, since a handler may set `search_path`. */
export async function openTable(
  pool: Pool,
  database: Database,
  shape: TableShape,
): Promise<string> {
  const name = tableName(shape, database);
  const table = (await findTable(pool, shape, name)) ?? (await createTable(pool, shape, name));
  await assertRights(pool, table);
  return table;
}

async function findTable(pool: Pool, shape: TableShape, name: string): Promise<string | undefined> {
  const [{ rows }] = await pool.sendAlone([
    `SELECT nspname::text, relpersistence::text,
       (SELECT string_agg(attname, ' ') FROM pg_attribute WHERE attrelid = c.oid),
       (SELECT string_agg(attname, ', ' ORDER BY attname) FROM pg_index JOIN pg_attribute
          ON attrelid = indrelid AND attnum = ANY(indkey) WHERE indrelid = c.oid AND indisprimary)
     FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)`,
    name,
  ]);
  if (rows.length === 0) return undefined;
  const [schema, persistence, present, primaryKey] = rows[0] as string[];
  const table = `${quoted(schema)}.${shape.name}`;
  const [columns, wantedKey] = [Object.keys(shape.columns), shape.primaryKey.join(', ')];
  const hasColumns = columns.every((column) => present.split(' ').includes(column));
  if (hasColumns && primaryKey === wantedKey && persistence === 'p') return table;
  throw new Error(
    `${table} exists, but is not a logged table with the primary key (${wantedKey}) and the ` +
      `columns ${columns.join(', ')}. Rename it, and the module will create its own.`,
  );
}

/** Without them every request would get a 503 that no retry can mend. Pruning locks rows. */
async function assertRights(pool: Pool, table: string): Promise<void> {
  const [{ rows }] = await pool.sendAlone([
    `SELECT string_agg(needed, ', '), current_user::text
     FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS needed
     WHERE NOT has_table_privilege($1, needed)`,
    table,
  ]);
  const [missing, user] = rows[0];
  if (!missing) return;
  throw new Error(`The app lacks rights. Run: GRANT ${missing} ON ${table} TO ${quoted(user!)}`);
}

async function createTable(pool: Pool, shape: TableShape, name: string): Promise<string> {
  try {
    // IF NOT EXISTS alone fails when two instances start at once.
    await pool.sendAlone(
      ['SELECT pg_advisory_xact_lock($1)::text', SCHEMA_LOCK],
      ...createTableSql(shape, name).map((sql): Statement => [sql]),
    );
  } catch (cause) {
    throw new Error(
      `Cannot create the table ${name}: ${messageOf(cause)}. ` +
        `Add ${shape.migration} to your migrations, or grant CREATE on the schema.`,
      { cause },
    );
  }
  return (await findTable(pool, shape, name))!;
}
