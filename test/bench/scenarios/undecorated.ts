import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { compare } from '../race.js';

const MIXES = {
  'after decorated traffic': { decoratedEvery: Infinity },
  'with 1 request in 50 decorated': { decoratedEvery: 50 },
};

const runsOf = (apps, job) => apps.map((app) => ({ app, job }));

export async function undecorated(lab) {
  const without = await lab.sharedApps(UNPROTECTED);
  const beside = await lab.sharedApps(POSTGRES);
  const text = await compare(lab, [
    { name: 'without the module', runs: runsOf(without, { decoratedEvery: Infinity }) },
    ...Object.entries(MIXES).map(([name, job]) => ({ name, runs: runsOf(beside, job) })),
  ]);
  return {
    title: 'An undecorated route',
    about: 'The same handler with no decorator. The figure for the mix counts all its requests.',
    text,
  };
}
