import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { READ_THEN_SLOW, SLOW_STEPS, WAIT_MS } from '../jobs.js';
import { compare, entrantsOf } from '../race.js';

const scenario = (title, handler, job) => async (lab) => {
  const connections = lab.plan.slowConnections;
  const entrants = await entrantsOf(lab, [UNPROTECTED, POSTGRES], () => ({ ...job, connections }));
  return {
    title,
    about: `${handler} ${connections} connections share the pool of 10.`,
    text: await compare(lab, entrants, { longerTurns: 2.4 }),
  };
};

export const slow = scenario(
  'A slow outside call',
  `The handler reads, waits ${WAIT_MS} ms, and then saves.`,
  READ_THEN_SLOW,
);

export const slowSteps = scenario(
  'Steps around a slow outside call',
  `One step saves, a second waits ${WAIT_MS} ms, and another save commits with the answer.`,
  SLOW_STEPS,
);
