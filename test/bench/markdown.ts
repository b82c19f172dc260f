import { median } from './statistics.js';

/** The first row's keys are the heading. */
export function table(rows) {
  const heading = Object.keys(rows[0]);
  const lines = [heading, heading.map(() => '---'), ...rows.map((row) => Object.values(row))];
  return lines.map((cells) => `| ${cells.join(' | ')} |`).join('\n');
}

export const whole = (value) => Math.round(value).toLocaleString('en').replaceAll(',', ' ');

export const megabytes = (bytes) => (bytes / 1e6).toFixed(1);

/** The median, with the lowest and highest where there are several. */
export function withSpread(values) {
  const [middle, lowest, highest] = [median(values), Math.min(...values), Math.max(...values)].map(
    (value) => value.toFixed(2),
  );
  return values.length > 1 ? `${middle} (${lowest}–${highest})` : middle;
}
