import { ON_NEST_10, ON_NEST_12 } from '../contenders.js';
import { compare, entrantsOf } from '../race.js';
import { storeKeys } from '../stored-keys.js';

export const FIRST_CALL = {
  title: 'First call',
  about: 'Every request has a new key.',
  jobFor: () => ({}),
  isClose: true,
};
export const REPLAY = {
  title: 'Replay',
  about: 'The requests cycle through 200 finished keys.',
  jobFor: (app) => storeKeys(app, 200),
};
const STORM = {
  title: 'A storm on one key',
  about:
    'All connections send one new key at once, and repeat it after a 409 until each has the ' +
    'answer. Then the next key follows.',
  jobFor: () => ({ storm: true }),
};

function scenario({ title, about, jobFor, isClose }, contenders) {
  return async (lab) => {
    const entrants = await entrantsOf(lab, contenders, jobFor);
    const text = await compare(lab, entrants, { alsoToLast: contenders === ON_NEST_10, isClose });
    return { title: contenders === ON_NEST_10 ? `${title}, against the peer` : title, about, text };
  };
}

export const firstCall = scenario(FIRST_CALL, ON_NEST_12);
export const replay = scenario(REPLAY, ON_NEST_12);
export const storm = scenario(STORM, ON_NEST_12);
export const peerFirstCall = scenario(FIRST_CALL, ON_NEST_10);
export const peerReplay = scenario(REPLAY, ON_NEST_10);
export const peerStorm = scenario(STORM, ON_NEST_10);
