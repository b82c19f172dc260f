export function percentile(values, share) {
  const sorted = Float64Array.from(values).sort();
  const position = (sorted.length - 1) * share;
  const [below, above] = [sorted[Math.floor(position)], sorted[Math.ceil(position)]];
  return below + (above - below) * (position % 1);
}

export const median = (values) => percentile(values, 0.5);

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A latency percentile over all requests of these turns. */
export function latency(turns, share) {
  return percentile(
    turns.flatMap((turn) => turn.latencies),
    share,
  );
}

/** Ratios of throughput, each taken within one round. */
export function ratios(turns, baselineTurns) {
  return turns.map((turn, round) => turn.perSecond / baselineTurns[round].perSecond);
}

/** The medians of the first half of the values, and of the second. */
export function halves(values) {
  const half = Math.ceil(values.length / 2);
  return [median(values.slice(0, half)), median(values.slice(-half))];
}

/** Whether the halves agree within 0.05, or within 5% above 1. */
export function repeats(values) {
  const [first, second] = halves(values);
  return Math.abs(first - second) <= 0.05 * Math.max(1, first, second);
}
