import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { compare } from '../race.js';

const MIXES = {
  'after decorated traffic': { decoratedEvery: Infinity },
  'with 1 request in 50 decorated': { decoratedEvery: 50 },
};

export async function undecorated(lab) {
  const without = await lab.sharedApp(UNPROTECTED);
  const beside = await lab.sharedApp(POSTGRES);
  const text = await compare(lab, [
    { name: 'without the module', app: without, job: { decoratedEvery: Infinity } },
    ...Object.entries(MIXES).map(([name, job]) => ({ name, app: beside, job })),
  ]);
  return {
    title: 'An undecorated route',
    about: 'The same handler with no decorator. The figure for the mix counts all its requests.',
    text,
  };
}
