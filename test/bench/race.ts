import { table, whole, withSpread } from './markdown.js';
import { profile } from './profile.js';
import { latency, median, ratios, sum } from './statistics.js';

export const BY_THROUGHPUT = { heading: 'To', of: (turn) => turn.perSecond };
export const BY_LATENCY = { heading: 'p50, to', of: (turn) => median(turn.latencies) };

/** The contenders' shared processes as entrants, each with the job that `jobFor(app)` gives it. */
export async function entrantsOf(lab, contenders, jobFor) {
  const entrants = [];
  for (const contender of contenders) {
    const app = await lab.sharedApp(contender);
    entrants.push({ name: contender.name, app, job: await jobFor(app) });
  }
  return entrants;
}

/**
 * Gives each entrant, `{ name, app, job }`, one turn in every round. The order rotates, so that a
 * drift in the machine's speed falls on all alike. Resolves to each entrant's turns.
 */
async function race(lab, entrants, { rounds, turnMs }) {
  // The process is warm, but this job may take another path through it.
  for (const { app, job } of entrants)
    await app.load({ ...job, durationMs: lab.plan.warmUpMs / 5 });

  const turns = entrants.map(() => []);
  for (let round = 0; round < rounds; round++) {
    for (let place = 0; place < entrants.length; place++) {
      const index = (round + place) % entrants.length;
      const { app, job } = entrants[index];
      turns[index].push(await app.load({ ...job, durationMs: turnMs }));
    }
  }
  return turns;
}

/**
 * Races the entrants, and resolves to a table of their ratios to the first and, with `alsoToLast`,
 * to the last. `moreRounds` and `longerTurns` multiply the plan's.
 */
export async function compare(lab, entrants, options = {}) {
  const { by = BY_THROUGHPUT, alsoToLast, moreRounds = 1, longerTurns = 1 } = options;
  const rounds = Math.ceil(lab.plan.rounds * moreRounds);
  const turnMs = lab.plan.turnMs * longerTurns;
  const turns = await race(lab, entrants, { rounds, turnMs });
  const bases = alsoToLast ? [0, entrants.length - 1] : [0];
  const milliseconds = (value) => value.toFixed(value < 10 ? 2 : 0);

  const rows = entrants.map(({ name, job }, index) => {
    const own = turns[index];
    const conflicts = sum(own.map((turn) => turn.conflicts)) / sum(own.map((turn) => turn.sent));
    const ratioTo = (base) => [
      `${by.heading} ${entrants[base].name}`,
      base === index ? '1' : withSpread(ratios(own, turns[base], by.of)),
    ];
    return {
      '': name,
      'Answers a second': whole(median(own.map((turn) => turn.perSecond))),
      ...Object.fromEntries(bases.map(ratioTo)),
      'p50 ms': milliseconds(latency(own, 0.5)),
      'p99 ms': milliseconds(latency(own, 0.99)),
      ...(job.storm && { '409s per answer': conflicts.toFixed(2) }),
    };
  });
  const profiles = lab.plan.profile ? await profile(lab, entrants) : [];
  return [table(rows), `${rounds} rounds of ${turnMs / 1000} s.`, ...profiles].join('\n\n');
}
