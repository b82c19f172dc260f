import { hash } from 'node:crypto';
import { serialize } from 'node:v8';
import type { AppQuery } from './packet.js';
import type { Transaction } from './transaction.js';

/** A read of the app's. Sent again, it tells whether its rows have changed under its reader. */
export interface Reading extends AppQuery {
  digest: string;
}

export function readingOf({ query, values }: AppQuery, result: unknown): Reading {
  return { query, values, digest: digestOf(result) };
}

/** The same reads, with what they give now. */
export async function readAgain(transaction: Transaction, readings: Reading[]): Promise<Reading[]> {
  const again: Reading[] = [];
  for (const reading of readings) again.push(readingOf(reading, await transaction.run(reading)));
  return again;
}

export async function haveChanged(transaction: Transaction, readings: Reading[]): Promise<boolean> {
  const again = await readAgain(transaction, readings);
  return again.some(({ digest }, index) => digest !== readings[index].digest);
}

function digestOf(result: unknown): string {
  // Without ORDER BY, a rollback can change the order of the same rows.
  const rows = (result as { rows: unknown[] }).rows.map((row) => hash('sha1', serialize(row)));
  return hash('sha1', rows.sort().join());
}
