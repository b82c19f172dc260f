import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { SLOW, SLOW_STEPS, WAIT_MS } from '../jobs.js';
import { compare, entrantsOf } from '../race.js';

const scenario = (title, handler, job) => async (lab) => {
  const connections = lab.plan.slowConnections;
  const entrants = await entrantsOf(lab, [UNPROTECTED, POSTGRES], () => ({ ...job, connections }));
  // At a few hundred requests a second, the route's code would not be compiled in time.
  for (const { app } of entrants)
    await app.load({ ...job, waitMs: 1, durationMs: lab.plan.warmUpMs });
  return {
    title,
    about: `${handler} ${connections} connections share the pool of 10.`,
    text: await compare(lab, entrants, { moreRounds: 0.45, longerTurns: 3 }),
  };
};

export const slow = scenario(
  'A slow outside call',
  `The handler waits ${WAIT_MS} ms, and then saves.`,
  SLOW,
);

export const slowSteps = scenario(
  'Steps around a slow outside call',
  `One step saves, a second waits ${WAIT_MS} ms, and another save commits with the answer.`,
  SLOW_STEPS,
);
