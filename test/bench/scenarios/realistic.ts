import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { REALISTIC } from '../jobs.js';
import { compare, entrantsOf } from '../race.js';

export async function realistic(lab) {
  return {
    title: 'A realistic route',
    about: 'A validation pipe, a serializer, and a transaction with a locked read and three saves.',
    text: await compare(lab, await entrantsOf(lab, [UNPROTECTED, POSTGRES], () => REALISTIC)),
  };
}

const WRITERS = {
  'Beside writers whose interceptor takes 50 ms after the handler': '/slow-interceptor',
  'Beside writers whose commit takes 50 ms, in a trigger that could write to any table':
    '/slow-trigger',
};

export async function readHeavy(lab) {
  const parts = [];
  for (const [title, path] of Object.entries(WRITERS)) {
    const job = { path: '/reads', beside: { path, connections: 2 } };
    const entrants = await entrantsOf(lab, [UNPROTECTED, POSTGRES], () => job);
    parts.push(`${title}:`, await compare(lab, entrants, { longerTurns: 2.4 }));
  }
  return {
    title: 'Reads beside slow commits',
    about:
      'Ten reads and a save, while two of the connections write to a table that is not read. ' +
      'A read waits for a commit that it may be able to see.',
    text: parts.join('\n\n'),
  };
}
