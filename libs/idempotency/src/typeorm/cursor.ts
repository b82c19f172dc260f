import { Readable } from 'node:stream';

const ROWS_PER_FETCH = 100;
let cursorCount = 0;

type Query = (sql: string, values?: unknown[]) => Promise<unknown>;

/** An SQL cursor: pg-query-stream would block the request's connection until its last row. */
export async function streamRows(query: Query, sql: string, values?: unknown[]): Promise<Readable> {
  const cursor = `idempotency_cursor_${++cursorCount}`;
  await query(`DECLARE ${cursor} NO SCROLL CURSOR FOR ${sql}`, values);
  return Readable.from(fetchAll(query, cursor));
}

async function* fetchAll(query: Query, cursor: string): AsyncGenerator<unknown> {
  let rows: unknown[];
  do {
    rows = (await query(`FETCH ${ROWS_PER_FETCH} FROM ${cursor}`)) as unknown[];
    yield* rows;
  } while (rows.length === ROWS_PER_FETCH);
  await query(`CLOSE ${cursor}`);
}
