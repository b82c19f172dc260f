import type { DataSource } from 'typeorm';
import type { IsolationLevel } from '../core/store.js';
import { messageOf } from '../core/exception.js';
import { SCHEMA_LOCK } from './lock-id.js';
import { CHECK_CLIENT } from './lock-statement.js';
import { createTableSql, quoted, TABLE, tableName } from './migration.js';

export interface Survey {
  /** Qualified, because a handler's `SET LOCAL search_path` outlives its savepoint. */
  table: string;
  role: string;
  isolationLevel: IsolationLevel;
  /** Whether Postgres can notice a dead client in mid-statement: from version 14, not on Windows. */
  checksClient: boolean;
}

type Query = (sql: string, values?: unknown[]) => Promise<Record<string, string>[]>;

const COLUMNS = 'body client_id created_at expires_at fingerprint headers key status';

/** Creates the table if it is missing, and learns what the claims need to know of the server. */
export async function survey(dataSource: DataSource): Promise<Survey> {
  const runner = dataSource.createQueryRunner('master');
  const query: Query = (sql, values) => runner.query(sql, values) as ReturnType<Query>;
  try {
    const name = tableName(dataSource.options);
    const table = (await findTable(query, name)) ?? (await createTable(query, name));
    await assertRights(query, table);
    const [{ level, role }] = await query(
      `SELECT upper(current_setting('default_transaction_isolation')) AS level,
         current_setting('role') AS role`,
    );
    const checksClient = await query(`SELECT ${CHECK_CLIENT}`).then(Boolean, () => false);
    const configured = (dataSource.options as { isolationLevel?: IsolationLevel }).isolationLevel;
    return { table, role, isolationLevel: configured ?? (level as IsolationLevel), checksClient };
  } finally {
    await runner.release();
  }
}

async function findTable(query: Query, name: string): Promise<string | undefined> {
  const [found] = await query(
    `SELECT nspname AS schema, relpersistence AS persistence,
       (SELECT string_agg(attname, ' ') FROM pg_attribute WHERE attrelid = c.oid) AS columns,
       (SELECT string_agg(attname, ' ' ORDER BY attname) FROM pg_index JOIN pg_attribute
          ON attrelid = indrelid AND attnum = ANY(indkey) WHERE indrelid = c.oid AND indisprimary) AS pk
     FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)`,
    [name],
  );
  if (!found) return undefined;
  const table = `${quoted(found.schema)}.${TABLE}`;
  const hasColumns = COLUMNS.split(' ').every((column) =>
    found.columns.split(' ').includes(column),
  );
  if (hasColumns && found.pk === 'client_id key' && found.persistence === 'p') return table;
  throw new Error(
    `${table} exists, but is not a logged table with the primary key (client_id, key) and the ` +
      `columns ${COLUMNS.replaceAll(' ', ', ')}. Rename it, and the module will create its own.`,
  );
}

/** Without them every request would get a 503 that no retry can mend. Pruning locks rows. */
async function assertRights(query: Query, table: string): Promise<void> {
  const [{ missing, name }] = await query(
    `SELECT string_agg(needed, ', ') AS missing, current_user AS name
     FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS needed
     WHERE NOT has_table_privilege($1, needed)`,
    [table],
  );
  if (!missing) return;
  throw new Error(`The app lacks rights. Run: GRANT ${missing} ON ${table} TO ${quoted(name)}`);
}

async function createTable(query: Query, name: string): Promise<string> {
  await query('BEGIN ISOLATION LEVEL READ COMMITTED');
  try {
    // IF NOT EXISTS alone fails when two instances start at once.
    await query('SELECT pg_advisory_xact_lock($1)', [SCHEMA_LOCK]);
    for (const sql of createTableSql(name)) await query(sql);
    await query('COMMIT');
  } catch (cause) {
    await query('ROLLBACK');
    throw new Error(
      `Cannot create the table ${name}: ${messageOf(cause)}. ` +
        'Add CreateIdempotencyKeys1798675200000 to your migrations, or grant CREATE on the schema.',
      { cause },
    );
  }
  return (await findTable(query, name))!;
}
