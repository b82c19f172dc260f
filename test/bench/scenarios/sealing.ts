import assert from 'node:assert/strict';
import { fresh, POSTGRES, SEALED } from '../contenders.js';
import { compare, entrantsOf } from '../race.js';
import { FIRST_CALL, REPLAY } from './throughput.js';

async function hasClearAnswer(app) {
  const found = `SELECT FROM idempotency_keys WHERE position('"currency"' IN body) > 0 LIMIT 1`;
  return (await app.sql(found)).length > 0;
}

export async function sealing(lab) {
  const clear = fresh(POSTGRES);
  const parts = [];
  // The difference is small, so the first call gets more rounds.
  for (const { title, jobFor, moreRounds } of [{ ...FIRST_CALL, moreRounds: 2 }, REPLAY]) {
    const entrants = await entrantsOf(lab, [clear, SEALED], jobFor);
    parts.push(`${title}:`, await compare(lab, entrants, { moreRounds }));
  }
  assert.ok(await hasClearAnswer(await lab.sharedApp(clear)), 'No clear answer is stored');
  assert.ok(!(await hasClearAnswer(await lab.sharedApp(SEALED))), 'An answer was not sealed');
  return {
    title: 'Sealed answers',
    about: 'The same small answer, stored in the clear and with `encryption: { keys }`.',
    text: parts.join('\n\n'),
  };
}
