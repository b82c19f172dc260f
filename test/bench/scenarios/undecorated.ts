import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { compare } from '../race.js';

const UNDECORATED = { decoratedEvery: Infinity };

const MIXES = {
  'after decorated traffic': UNDECORATED,
  'with 1 request in 50 decorated': { decoratedEvery: 50 },
};

const runsOf = (apps, job) => apps.map((app) => ({ app, job }));

export async function undecorated(lab) {
  const without = await lab.sharedApps(UNPROTECTED);
  const beside = await lab.sharedApps(POSTGRES);
  // Decorated requests never reach TypeORM's own transactions, so that code is still cold.
  for (const app of [...without, ...beside]) await lab.warmUp(app, UNDECORATED);
  const entrants = [
    { name: 'without the module', runs: runsOf(without, UNDECORATED) },
    ...Object.entries(MIXES).map(([name, job]) => ({ name, runs: runsOf(beside, job) })),
  ];
  const text = await compare(lab, entrants, { isClose: true });
  return {
    title: 'An undecorated route',
    about: 'The same handler with no decorator. The figure for the mix counts all its requests.',
    text,
  };
}
