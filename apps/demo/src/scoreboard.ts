import { isDeepStrictEqual } from 'node:util';
import { queryOnce } from '../../../libs/local-postgres/src/index.js';
import type { Answer } from './api-client.js';

export type Counts = Record<string, number>;

/** Prints what a scene counted, and fails the process if that is not what it should be. */
export function report(scene: string, counted: Counts, expected: Counts): void {
  const right = isDeepStrictEqual(counted, expected);
  console.log(`${right ? 'ok   ' : 'WRONG'} ${scene}\n      ${format(counted)}`);
  if (right) return;
  console.log(`      expected ${format(expected)}`);
  process.exitCode = 1;
}

/** How many answers there were of each kind, such as "201 replayed". */
export function countAnswers(answers: Answer[]): Counts {
  const counts: Counts = {};
  for (const { status, replayed } of answers) {
    const kind = `${status} ${replayed ? 'replayed' : status < 400 ? 'new' : 'refused'}`;
    counts[kind] = (counts[kind] ?? 0) + 1;
  }
  return counts;
}

/** For one reference: the app's orders, the processor's charges, and the orders booked or undone. */
export async function countRows(databaseUrl: string, reference: string): Promise<Counts> {
  const [{ undone, ...counts }] = await queryOnce<Counts>(
    databaseUrl,
    `SELECT count(*)::int AS orders,
            (SELECT count(*)::int FROM simulated_processor.operations
             WHERE kind = 'charge' AND request ->> 'reference' = $1) AS charges,
            count(*) FILTER (WHERE status IN ('succeeded', 'settled'))::int AS booked,
            count(*) FILTER (WHERE status = 'declined')::int AS undone
     FROM payments WHERE reference = $1`,
    [reference],
  );
  return undone ? { ...counts, undone } : counts;
}

function format(counts: Counts): string {
  return Object.entries(counts)
    .map(([name, count]) => `${name}: ${count}`)
    .join(', ');
}
