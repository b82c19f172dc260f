import { isTransient, sqlState } from '../errors.js';
import type { PgClient } from './pg.js';
import { type Pipeline, sendPipeline, type Statement } from './pipeline.js';
import { forgetPrepared, nameOf, prepared, preparedNames } from './prepared.js';

const MAX_INSERTS = 100;
const MAX_LENGTH = 4_000;

const NAME = String.raw`(?:"[\w -]+"|[a-z_]\w*)`;
const listOf = (item: string): string => `${item}(?:, ?${item})*`;

/** One row of parameters. It has no plan to choose, and its types all come from the table. */
const PLAIN_INSERT = new RegExp(
  String.raw`^INSERT INTO (${NAME}(?:\.${NAME})?) ?\(${listOf(NAME)}\) ` +
    String.raw`VALUES ?\(${listOf(String.raw`(?:\$\d+|DEFAULT)`)}\)` +
    String.raw`(?: RETURNING (?:\*|${listOf(String.raw`(?:${NAME}\.){0,2}${NAME}`)}))?$`,
  'i',
);

/** Fails unless it is a table with no domain, whose changed default a prepared statement misses. */
const ASSERT_PLAIN_TABLE = `SELECT (1 / bool_and(relkind IN ('r', 'p') AND typtype <> 'd')::int)::text
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
  WHERE c.oid = $1::regclass`;

interface Insert {
  name: string;
  table: string;
  guards: Statement[];
}

/** By their text. One whose guard has failed stays, as `undefined`, and is never prepared again. */
const inserts = new Map<string, Insert | undefined>();

/**
 * Sends a pipeline, and lets Postgres keep the plan of an `INSERT` that begins a transaction. Only
 * there can a stale one be sent again with nothing lost.
 */
export function sendPreparing(client: PgClient, pipeline: Pipeline): Promise<unknown> {
  const { internal, app, replies } = pipeline;
  const names = app && client.connection && preparedNames(client);
  const insert = names && internal[0]?.[0].startsWith('BEGIN') && insertOf(textOf(app.query));
  if (!insert) return sendPipeline(client, pipeline);
  const guarded = [...internal, ...insert.guards];
  if (!names.has(insert.name)) guarded.push([ASSERT_PLAIN_TABLE, insert.table]);
  const onResult = (result: unknown): unknown => ((replies.length = internal.length), result);
  const onError = async (error: unknown): Promise<unknown> => {
    const isStale = replies.length >= internal.length && replies.length < guarded.length;
    forgetPrepared(client, error);
    replies.splice(internal.length);
    if (!isStale || !sqlState(error) || isTransient(error)) throw error;
    inserts.set(textOf(app.query), undefined);
    await sendPipeline(client, { internal: [['ROLLBACK']], replies: [] });
    replies.length = 0;
    return sendPipeline(client, pipeline);
  };
  return sendPipeline(client, { internal: guarded, app, replies, appName: insert.name }).then(
    onResult,
    onError,
  );
}

/** Empty for a query that has a name or parameter types of its own. */
function textOf(query: unknown): string {
  if (typeof query === 'string') return query;
  const { text, name, types } = query as { text?: string; name?: string; types?: unknown };
  return name || Array.isArray(types) ? '' : String(text);
}

function insertOf(text: string): Insert | undefined {
  if (text.length > MAX_LENGTH) return undefined;
  if (inserts.has(text) || inserts.size >= MAX_INSERTS) return inserts.get(text);
  const table = PLAIN_INSERT.exec(text)?.[1];
  if (!table) return undefined;
  // A prepared INSERT keeps its parameters' types when a column changes, and misses a new table that
  // hides its own. This reads nothing, but fails in both cases, and for another tenant's table.
  const guard = prepared(`SELECT *, idempotency_${inserts.size}
    FROM (SELECT) AS nothing LEFT JOIN ONLY ${table} AS idempotency_${inserts.size} ON false
    WHERE 1 / (to_regclass('${table}') = '${table}'::regclass)::int = 0`);
  // The INSERT's own lock comes first. With only the guard's weaker one, it would deadlock a migration.
  const lock = prepared(`LOCK TABLE ONLY ${table} IN ROW EXCLUSIVE MODE`);
  inserts.set(text, { name: `${nameOf(guard)}_insert`, table, guards: [[lock], [guard]] });
  return inserts.get(text);
}
