import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { compare, entrantsOf } from '../race.js';
import { storeKeys } from '../stored-keys.js';

// Fewer connections, or a turn would be over before each had been answered.
const BODY = { bodyBytes: 1e6, connections: 8 };
const ANSWER = { answerBytes: 1e6, connections: 8 };

const JOBS = {
  'A JSON body of 1 MB': () => BODY,
  'An answer of 1 MB': () => ANSWER,
  'Its replay': (app) => storeKeys(app, 20, ANSWER),
};

export async function bodySize(lab) {
  const parts = [];
  for (const [title, jobFor] of Object.entries(JOBS)) {
    const entrants = await entrantsOf(lab, [UNPROTECTED, POSTGRES], jobFor);
    parts.push(`${title}:`, await compare(lab, entrants));
  }
  // Its dirty pages must not weigh on later scenarios.
  for (const app of await lab.sharedApps(POSTGRES)) await app.sql('TRUNCATE idempotency_keys');
  return {
    title: 'Large bodies and answers',
    about: `Each is a list of line items with random ids, on ${BODY.connections} connections.`,
    text: parts.join('\n\n'),
  };
}
