import { table, whole, withSpread } from './markdown.js';
import { profile } from './profile.js';
import { latency, median, ratios, sum } from './statistics.js';

/**
 * Gives each entrant, `{ name, app, job }`, one turn in every round. The order rotates, so that a
 * drift in the machine's speed falls on all alike. Resolves to each entrant's turns.
 */
async function race(lab, entrants) {
  const { rounds, turnMs } = lab.plan;
  const takeTurn = ({ app, job }) => app.load({ ...job, durationMs: turnMs });
  for (const entrant of entrants) await takeTurn(entrant);

  const turns = entrants.map(() => []);
  for (let round = 0; round < rounds; round++) {
    for (let place = 0; place < entrants.length; place++) {
      const index = (round + place) % entrants.length;
      turns[index].push(await takeTurn(entrants[index]));
    }
  }
  return turns;
}

/** Races the entrants and reports each as a ratio to the first. */
export async function compare(lab, entrants) {
  const turns = await race(lab, entrants);
  const rows = entrants.map(({ name, job }, index) => {
    const own = turns[index];
    const conflicts = sum(own.map((turn) => turn.conflicts)) / sum(own.map((turn) => turn.sent));
    return {
      '': name,
      'Answers a second': whole(median(own.map((turn) => turn.perSecond))),
      Ratio: index === 0 ? '1' : withSpread(ratios(own, turns[0])),
      'p50 ms': latency(own, 0.5).toFixed(1),
      'p99 ms': latency(own, 0.99).toFixed(1),
      ...(job.storm && { '409s per answer': conflicts.toFixed(2) }),
    };
  });
  const profiles = lab.plan.profile ? await profile(lab, entrants) : [];
  return { turns, text: [table(rows), ...profiles].join('\n\n') };
}
