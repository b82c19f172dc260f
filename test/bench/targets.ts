import { table, withSpread } from './markdown.js';
import { median } from './statistics.js';

// A target is judged on the median of its values.
const target = (words, holds) => (limit, name, values) => ({
  name,
  wanted: `${words} ${limit}`,
  measured: withSpread(values),
  isMet: holds(median(values), limit),
});

export const atLeast = target('at least', (value, limit) => value >= limit);
export const atMost = target('at most', (value, limit) => value <= limit);

export function targetsTable(targets) {
  return table(
    targets.map(({ name, wanted, measured, isMet }) => ({
      Target: name,
      Wanted: wanted,
      Measured: measured,
      Result: isMet ? 'met' : '**missed**',
    })),
  );
}
