import assert from 'node:assert/strict';
import { POSTGRES } from '../contenders.js';
import { megabytes, table, whole } from '../markdown.js';
import { latency, median } from '../statistics.js';
import { seedKeys } from '../stored-keys.js';

const LONGEST_PRUNE_MS = 600_000;

async function turnsWhile(lab, app, goOn) {
  const turns = [];
  do {
    // Longer turns, because the load pauses between them and pruning does not.
    const turn = await app.load({ durationMs: 9 * lab.plan.turnMs });
    turns.push({ ...turn, ...(await app.ask('memory')) });
  } while (goOn(turns.length));
  return turns;
}

async function pruneUnderLoad(lab, app) {
  const start = performance.now();
  let seconds;
  const pruned = app.ask('prune').finally(() => (seconds = (performance.now() - start) / 1000));
  const loaded = turnsWhile(lab, app, () => {
    assert.ok(performance.now() - start < LONGEST_PRUNE_MS, 'Pruning does not finish');
    return seconds === undefined;
  });
  const [removed, during] = await Promise.all([pruned, loaded]);
  const left = await app.sql('SELECT 1 FROM idempotency_keys WHERE expires_at < now() LIMIT 1');
  assert.deepEqual({ removed, left }, { removed: lab.plan.expiredKeys, left: [] });
  return { during, seconds };
}

const highest = (turns, gauge) => Math.max(...turns.map((turn) => turn[gauge]));

async function measure(lab, app) {
  const { expiredKeys, rounds } = lab.plan;
  const quietTurns = () => turnsWhile(lab, app, (taken) => taken < rounds / 3);
  await lab.warmUp(app);
  await seedKeys(app, expiredKeys, '-2 hours');
  const before = await quietTurns();
  const { during, seconds } = await pruneUnderLoad(lab, app);
  const after = await quietTurns();

  const rows = Object.entries({ before, during, after }).map(([phase, turns]) => ({
    '': phase,
    'Answers a second': whole(median(turns.map((turn) => turn.perSecond))),
    'p50 ms': latency(turns, 0.5).toFixed(1),
    'p99 ms': latency(turns, 0.99).toFixed(1),
    'Most live memory, MB': megabytes(highest(turns, 'live')),
    'Most resident, MB': megabytes(highest(turns, 'rss')),
  }));
  return {
    title: 'Pruning under load',
    about: `First calls on Postgres while the app pruned ${whole(expiredKeys)} keys, in ${whole(seconds)} s.`,
    text: table(rows),
  };
}

export const pruning = (lab) => lab.withNewApp(POSTGRES, (app) => measure(lab, app));
