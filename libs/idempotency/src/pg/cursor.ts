import { ignore } from '../core/async.js';
import type { Query } from '../postgres/session.js';
import { type Callback, settle } from './query-call.js';

/** pg-cursor. */
interface Cursor {
  text: string;
  values: unknown[] | null;
  _conf: { rowMode?: string; types?: unknown };
  read(count: number, callback?: Callback): unknown;
  close(callback?: Callback): unknown;
}

let cursorCount = 0;

/** The query if it is a pg-cursor, or the one inside a pg-query-stream. */
export function cursorOf(query: unknown): Cursor | undefined {
  const cursor = ((query as { cursor?: unknown }).cursor ?? query) as Cursor;
  return typeof cursor.read === 'function' && cursor._conf ? cursor : undefined;
}

/** Serves it from an SQL cursor, since it would block the request's connection until its last row. */
export function serveCursor(cursor: Cursor, query: Query): void {
  const name = `idempotency_pg_cursor_${++cursorCount}`;
  const { rowMode, types } = cursor._conf;
  const declared = query(
    `DECLARE ${name} NO SCROLL CURSOR FOR ${cursor.text}`,
    cursor.values ?? [],
  );
  declared.catch(ignore);
  let closed: Promise<unknown> | undefined;
  const fetch = async (count: number): Promise<{ rows: unknown[] }> => {
    if (closed) return { rows: [] };
    await declared;
    const text = `FETCH ${Math.trunc(count) || 'ALL'} FROM ${name}`;
    return (await query({ text, rowMode, types })) as { rows: unknown[] };
  };
  cursor.read = (count, callback) =>
    callback
      ? void fetch(count).then((result) => callback(null, result.rows, result), callback)
      : fetch(count).then(({ rows }) => rows);
  cursor.close = (callback) =>
    settle((closed ??= declared.then(() => query(`CLOSE ${name}`)).then(ignore, ignore)), callback);
}
