import { fresh, POSTGRES, RELEASED } from '../contenders.js';
import { BY_LATENCY, compare, entrantsOf } from '../race.js';
import { FIRST_CALL, REPLAY } from './throughput.js';

export async function latency(lab) {
  const contenders = [RELEASED, fresh(POSTGRES)];
  const parts = [];
  for (const { title, jobFor } of [FIRST_CALL, REPLAY]) {
    const alone = async (app) => ({ ...(await jobFor(app)), connections: 1 });
    const entrants = await entrantsOf(lab, contenders, alone);
    parts.push(`${title}:`, await compare(lab, entrants, { by: BY_LATENCY, longerTurns: 0.5 }));
  }
  return {
    title: 'Latency at one connection',
    about: 'One request at a time on Postgres, against the last release. A lower ratio is better.',
    text: parts.join('\n\n'),
  };
}
