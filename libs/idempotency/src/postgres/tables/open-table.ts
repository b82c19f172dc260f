import { messageOf } from '../../core/exception.js';
import type { Database } from '../connection/pg.js';
import type { Statement } from '../connection/pipeline.js';
import type { Pool } from '../connection/pool.js';
import { FENCE, sqlState } from '../errors.js';
import { SCHEMA_LOCK } from './lock-id.js';
import { createTableSql, quoted, tableName, type TableShape } from './migration.js';

/** The table works, but would be silently wrong. No app may start with it. */
export class UnsafeTableError extends Error {}

/** Fails if the table is published. A subscriber stops at the first row of a table that it lacks. */
const ASSERT_UNPUBLISHED = `SELECT (1 / (count(*) = 0)::int)::text
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  JOIN pg_publication_tables ON (schemaname, tablename) = (nspname, relname)
  WHERE c.oid = to_regclass($1)`;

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
    `SELECT string_agg(needed, ', '), current_user::text, row_security_active($1)::text
     FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS needed
     WHERE NOT has_table_privilege($1, needed)`,
    table,
  ]);
  const [missing, user, hidesRows] = rows[0];
  if (hidesRows === 'true') {
    throw new UnsafeTableError(
      `Row-level security on ${table} could hide a stored answer, and its retry would run again. ` +
        `Run: ALTER TABLE ${table} DISABLE ROW LEVEL SECURITY`,
    );
  }
  if (!missing) return;
  throw new Error(`The app lacks rights. Run: GRANT ${missing} ON ${table} TO ${quoted(user!)}`);
}

async function createTable(pool: Pool, shape: TableShape, name: string): Promise<string> {
  try {
    // IF NOT EXISTS alone fails when two instances start at once.
    await pool.sendAlone(
      ['SELECT pg_advisory_xact_lock($1)::text', SCHEMA_LOCK],
      ...createTableSql(shape, name).map((sql): Statement => [sql]),
      [ASSERT_UNPUBLISHED, name],
    );
  } catch (cause) {
    const problem =
      sqlState(cause) === FENCE
        ? 'a publication would cover it, and halt every subscriber that lacks it. ' +
          `Create it on the subscribers, and then add ${shape.migration} to your migrations.`
        : `${messageOf(cause)}. Add ${shape.migration} to your migrations, or grant CREATE on the schema.`;
    throw new Error(`Cannot create the table ${name}: ${problem}`, { cause });
  }
  return (await findTable(pool, shape, name))!;
}
