import { DBOS, POSTGRES, UNPROTECTED } from '../contenders.js';
import { DBOS_VERSION } from '../installs.js';
import { STEPS } from '../jobs.js';
import { compare, entrantsOf } from '../race.js';

export async function steps(lab) {
  const entrants = await entrantsOf(lab, [UNPROTECTED, POSTGRES, DBOS], () => STEPS);
  return {
    title: 'Steps, against DBOS',
    about:
      'A save, an outside call that returns at once, and another save. ' +
      `DBOS ${DBOS_VERSION} runs in the same app, as one workflow of three \`DBOS.runStep()\` calls ` +
      "whose id is the key. Its tables are in the app's database, behind its own default pool. It " +
      'uses no DBOS data source, so each save commits apart from its checkpoint.',
    text: await compare(lab, entrants, { alsoToLast: true }),
  };
}
