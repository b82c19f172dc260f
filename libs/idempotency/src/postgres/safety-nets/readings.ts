import { hash } from 'node:crypto';
import { serialize } from 'node:v8';
import type { AppQuery } from '../connection/pipeline.js';
import type { LazyTransaction } from '../transaction/lazy-transaction.js';

/** A read of the app's. Sent again, it tells whether its rows have changed under its reader. */
export interface Reading extends AppQuery {
  /** A digest of each row. Sorted, since without ORDER BY a write can change their order. */
  rows: string[];
}

export function readingOf({ query, values }: AppQuery, result: unknown): Reading {
  const rows = (result as { rows: unknown[] }).rows.map((row) => hash('sha1', serialize(row)));
  return { query, values, rows: rows.sort() };
}

/** The reads, with what they give now. */
export async function readAgain(
  transaction: LazyTransaction,
  reads: AppQuery[],
): Promise<Reading[]> {
  const again: Reading[] = [];
  for (const read of reads) again.push(readingOf(read, await transaction.run(read)));
  return again;
}

export async function haveChanged(
  transaction: LazyTransaction,
  readings: Reading[],
): Promise<boolean> {
  const again = await readAgain(transaction, readings);
  return again.some(({ rows }, index) => rows.join() !== readings[index].rows.join());
}

/** A new row does not count, since a row lock keeps no insert out. */
export async function haveLostRows(
  transaction: LazyTransaction,
  before: Reading[],
): Promise<boolean> {
  const again = await readAgain(transaction, before);
  return again.some(({ rows }, index) => {
    const present = new Set(rows);
    return before[index].rows.some((row) => !present.has(row));
  });
}
