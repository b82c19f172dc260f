import { ON_NEST_10, ON_NEST_12 } from '../contenders.js';
import { compare } from '../race.js';
import { ratios } from '../statistics.js';
import { storeKeys } from '../stored-keys.js';
import { atLeast } from '../targets.js';

const FIRST_CALL = {
  title: 'First call',
  about: 'Every request has a new key.',
  jobFor: () => ({}),
};
const REPLAY = {
  title: 'Replay',
  about: 'The requests cycle through 500 finished keys.',
  jobFor: (app) => storeKeys(app, 500),
};
const STORM = {
  title: 'A storm on one key',
  about:
    'All connections send one new key at once, and repeat it after a 409 until each has the ' +
    'answer. Then the next key follows.',
  jobFor: () => ({ storm: true }),
};

function scenario({ title, about, jobFor }, contenders, targetsOf = () => []) {
  return async (lab) => {
    const entrants = [];
    for (const contender of contenders) {
      const app = await lab.sharedApp(contender);
      entrants.push({ name: contender.name, app, job: await jobFor(app) });
    }
    const { turns, text } = await compare(lab, entrants);
    const where = contenders === ON_NEST_10 ? ', against the peer' : '';
    return { title: title + where, about, text, targets: targetsOf(turns) };
  };
}

export const firstCall = scenario(FIRST_CALL, ON_NEST_12, ([unprotected, postgres, separate]) => [
  atLeast(0.7, 'First call, Postgres, to unprotected', ratios(postgres, unprotected)),
  atLeast(1.5, 'First call, Postgres, to separate commits', ratios(postgres, separate)),
]);

export const replay = scenario(REPLAY, ON_NEST_12, ([unprotected, postgres]) => [
  atLeast(1.5, 'Replay, Postgres, to unprotected', ratios(postgres, unprotected)),
]);

export const storm = scenario(STORM, ON_NEST_12);

const againstPeer = (load) =>
  scenario(load, ON_NEST_10, ([, redis, peer]) => [
    atLeast(1, `${load.title}, Redis, to the peer`, ratios(redis, peer)),
  ]);

export const peerFirstCall = againstPeer(FIRST_CALL);
export const peerReplay = againstPeer(REPLAY);
export const peerStorm = scenario(STORM, ON_NEST_10);
