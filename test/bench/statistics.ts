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

/** Ratios of a turn's `measure`, each taken within one round. */
export function ratios(turns, baselineTurns, measure) {
  return turns.map((turn, round) => measure(turn) / measure(baselineTurns[round]));
}
