import { createHash } from 'node:crypto';

/** Gives an integer from 0 up to, but not including, `limit`. */
export type Random = (limit: number) => number;

/** A stream that depends only on its labels, so that timing cannot change what a seed means. */
export function seededRandom(...labels: unknown[]): Random {
  let draws = 0;
  return (limit) =>
    createHash('sha256')
      .update(`${labels.join('/')}/${draws++}`)
      .digest()
      .readUInt32BE() % limit;
}

export function shuffled<T>(items: T[], random: Random): T[] {
  const rest = [...items];
  return items.map(() => rest.splice(random(rest.length), 1)[0]);
}
