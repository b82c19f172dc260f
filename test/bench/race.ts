import { table, whole, withHalves } from './markdown.js';
import { profile } from './profile.js';
import { latency, median, ratios, repeats, sum } from './statistics.js';
import { loadWithUsage } from './usage.js';

/** The contenders' shared processes as entrants, each with the job that `jobFor(app)` gives it. */
export async function entrantsOf(lab, contenders, jobFor) {
  const entrants = [];
  for (const contender of contenders) {
    const runs = [];
    for (const app of await lab.sharedApps(contender)) runs.push({ app, job: await jobFor(app) });
    entrants.push({ name: contender.name, runs });
  }
  return entrants;
}

/**
 * Gives each entrant, `{ name, runs: [{ app, job }] }`, one turn in every round, with the next of its
 * runs. The order rotates, so that a drift in the machine's speed falls on all alike. Resolves to
 * each entrant's turns.
 */
async function race(lab, entrants, bases, turnMs, rounds) {
  const { processes, maxRounds, warmUpMs, warmUpRequests } = lab.plan;
  // The process is warm, but this job may take another path through it.
  for (const { app, job } of entrants.flatMap(({ runs }) => runs)) {
    // At a few hundred requests a second, a slow route's code would not be compiled in time.
    const hurried = job.waitMs ? { ...job, waitMs: 1 } : job;
    await app.load({ ...hurried, durationMs: warmUpMs / 4, requests: warmUpRequests / 2 });
  }

  const turns = entrants.map(() => []);
  const isSteady = () =>
    bases.every((base) => turns.every((own) => repeats(ratios(own, turns[base]))));
  for (let round = 0; round < maxRounds; round++) {
    if (round >= rounds && round % (2 * processes) === 0 && isSteady()) break;
    for (let place = 0; place < entrants.length; place++) {
      const index = (round + place) % entrants.length;
      const { runs } = entrants[index];
      const { app, job } = runs[round % runs.length];
      turns[index].push(await loadWithUsage(app, { ...job, durationMs: turnMs }));
    }
  }
  return turns;
}

/**
 * Races the entrants, and resolves to a table of their ratios to the first and, with `alsoToLast`,
 * to the last. `longerTurns` multiplies the plan's, and a race that `isClose` has more rounds.
 */
export async function compare(lab, entrants, options = {}) {
  const { alsoToLast = false, longerTurns = 1, isClose = false } = options;
  const rounds = isClose ? lab.plan.closeRounds : lab.plan.rounds;
  const turnMs = lab.plan.turnMs * longerTurns;
  const bases = alsoToLast ? [0, entrants.length - 1] : [0];
  const turns = await race(lab, entrants, bases, turnMs, rounds);
  const milliseconds = (value) => value.toFixed(value < 10 ? 2 : 0);

  const rows = entrants.map(({ name, runs: [{ job }] }, index) => {
    const own = turns[index];
    const each = (count) => sum(own.map((turn) => turn[count])) / sum(own.map((turn) => turn.sent));
    const ratioTo = (base) => [
      `To ${entrants[base].name}`,
      base === index ? '1' : withHalves(ratios(own, turns[base])),
    ];
    return {
      '': name,
      'Answers a second': whole(median(own.map((turn) => turn.perSecond))),
      ...Object.fromEntries(bases.map(ratioTo)),
      'p50 ms': milliseconds(latency(own, 0.5)),
      'p99 ms': milliseconds(latency(own, 0.99)),
      'App µs': whole(each('appMicros')),
      'Postgres µs': whole(each('postgresMicros')),
      'Promoted bytes': whole(each('promotedBytes')),
      ...(job.storm && { '409s per answer': each('conflicts').toFixed(2) }),
    };
  });
  const profiles = lab.plan.profile ? await profile(lab, entrants) : [];
  return [table(rows), `${turns[0].length} rounds of ${turnMs / 1000} s.`, ...profiles].join(
    '\n\n',
  );
}
