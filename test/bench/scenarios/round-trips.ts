import { PEER, POSTGRES, REDIS, SEPARATE_COMMITS, UNPROTECTED } from '../contenders.js';
import { startCountingProxy } from '../counting-proxy.js';
import { table } from '../markdown.js';
import { storeKeys } from '../stored-keys.js';
import { atMost } from '../targets.js';
import { sleep } from '../../support/waiting.js';

const REQUESTS = 50;
const ONE_AT_A_TIME = { connections: 1, requests: REQUESTS };

async function countFor(lab, contender) {
  const postgres = await startCountingProxy(lab.postgres.url);
  const redis = await startCountingProxy(lab.redisUrl);
  const reach = (url) => {
    const { port } = url.startsWith('redis:') ? redis : postgres;
    return Object.assign(new URL(url), { port }).href;
  };
  const perRequest = async (app, job) => {
    for (const { counts } of [postgres, redis]) counts.roundTrips = counts.commits = 0;
    await app.load(job);
    // A replay's rollback may follow its answer.
    await sleep(100);
    const { roundTrips, commits } = postgres.counts;
    return [roundTrips, commits, redis.counts.roundTrips].map((count) => count / REQUESTS);
  };
  const measure = async (app) => {
    // Opens the pool's connections and loads Redis's scripts, which no later request pays for.
    const replays = await storeKeys(app, 200);
    return {
      first: await perRequest(app, ONE_AT_A_TIME),
      replay: await perRequest(app, { ...replays, ...ONE_AT_A_TIME }),
    };
  };
  return lab.withNewApp(contender, measure, reach).finally(() => {
    postgres.close();
    redis.close();
  });
}

export async function roundTrips(lab) {
  const contenders = [UNPROTECTED, POSTGRES, SEPARATE_COMMITS, REDIS, PEER];
  const counted = [];
  for (const contender of contenders) counted.push(await countFor(lab, contender));
  const [unprotected, postgres] = counted;
  return {
    title: 'Round trips and commits',
    about:
      'Postgres round trips / commits / Redis round trips for each request, counted by a proxy. ' +
      'The unprotected `save()` runs in a transaction of its own.',
    text: table(
      counted.map(({ first, replay }, index) => ({
        '': contenders[index].name,
        'First call': first.join(' / '),
        Replay: replay.join(' / '),
      })),
    ),
    targets: ['Round trips', 'Commits'].map((name, index) => ({
      ...atMost(unprotected.first[index], `${name} of a first call, Postgres`, [
        postgres.first[index],
      ]),
      isCount: true,
    })),
  };
}
