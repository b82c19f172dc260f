import { halves, median, repeats } from './statistics.js';

/** The first row's keys are the heading. */
export function table(rows) {
  const heading = Object.keys(rows[0]);
  const lines = [heading, heading.map(() => '---'), ...rows.map((row) => Object.values(row))];
  return lines.map((cells) => `| ${cells.join(' | ')} |`).join('\n');
}

export const whole = (value) => Math.round(value).toLocaleString('en').replaceAll(',', ' ');

export const megabytes = (bytes) => (bytes / 1e6).toFixed(1);

/** The median, and those of the two halves. */
export function withHalves(values) {
  const [middle, first, second] = [median(values), ...halves(values)].map((it) => it.toFixed(2));
  if (values.length === 1) return middle;
  return `${middle} (${first}, ${second}${repeats(values) ? '' : ': did not repeat'})`;
}
