import assert from 'node:assert/strict';
import { POSTGRES, SEALED } from '../contenders.js';
import { compare, entrantsOf } from '../race.js';
import { FIRST_CALL, REPLAY } from './throughput.js';

async function hasClearAnswer([app]) {
  const found = `SELECT FROM idempotency_keys WHERE position('"currency"' IN body) > 0 LIMIT 1`;
  return (await app.sql(found)).length > 0;
}

export async function sealing(lab) {
  const parts = [];
  for (const { title, jobFor } of [FIRST_CALL, REPLAY]) {
    const entrants = await entrantsOf(lab, [POSTGRES, SEALED], jobFor);
    parts.push(`${title}:`, await compare(lab, entrants));
  }
  assert.ok(await hasClearAnswer(await lab.sharedApps(POSTGRES)), 'No clear answer is stored');
  assert.ok(!(await hasClearAnswer(await lab.sharedApps(SEALED))), 'An answer was not sealed');
  return {
    title: 'Sealed answers',
    about: 'The same small answer, stored in the clear and with `encryption: { keys }`.',
    text: parts.join('\n\n'),
  };
}
