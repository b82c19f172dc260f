import assert from 'node:assert/strict';
import { queryOnce } from '../../../libs/local-postgres/src/index.js';
import { sleep } from '../../support/waiting.js';
import { DBOS, PEER, POSTGRES, REDIS, SEPARATE_COMMITS, UNPROTECTED } from '../contenders.js';
import { startCountingProxy } from '../counting-proxy.js';
import { STEPS } from '../jobs.js';
import { table } from '../markdown.js';
import { CONNECTIONS } from '../running-app.js';
import { storeKeys } from '../stored-keys.js';

const ABOUT =
  'Postgres round trips / commits / Redis round trips for each request. A proxy counts the round ' +
  'trips. The commits are those in the write-ahead log, so one that wrote nothing is not among them.';

/** Needs Postgres 15 or later, for pg_walinspect. */
async function commitsDuring({ url }, work) {
  await queryOnce(url, 'CREATE EXTENSION IF NOT EXISTS pg_walinspect');
  const [{ start }] = await queryOnce(url, 'SELECT pg_current_wal_insert_lsn() AS start');
  await work();
  // This commit flushes the log, and keeps the range from being empty.
  await queryOnce(url, 'ALTER DATABASE postgres CONNECTION LIMIT -1');
  // Leaves out commits that change the catalog: that one, and autovacuum's.
  const [{ count }] = await queryOnce(
    url,
    `SELECT count(*)::int FROM pg_get_wal_records_info($1, pg_current_wal_flush_lsn())
     WHERE resource_manager = 'Transaction' AND record_type = 'COMMIT'
       AND description NOT LIKE '%inval msgs%'`,
    [start],
  );
  return count;
}

/** `jobsFor(app)` resolves to the jobs by name, and this to their counts by name. */
async function countFor(lab, contender, jobsFor) {
  const requests = lab.plan.countedRequests;
  const postgres = await startCountingProxy(lab.postgres.url);
  const redis = await startCountingProxy(lab.redisUrl);
  const reach = (url) => {
    const { port } = url.startsWith('redis:') ? redis : postgres;
    return Object.assign(new URL(url), { port }).href;
  };
  // An unlock may follow its answer.
  const settle = () => sleep(50);
  const perRequest = async (app, job) => {
    const commits = await commitsDuring(lab.postgres, async () => {
      postgres.counts.roundTrips = redis.counts.roundTrips = 0;
      await app.load({ ...job, requests }).then(settle);
    });
    const counts = [postgres.counts.roundTrips, commits, redis.counts.roundTrips];
    return counts.map((count) => Number((count / requests).toFixed(1)));
  };
  const measure = async (app) => {
    const jobs = await jobsFor(app);
    await settle();
    const counted = {};
    for (const [name, job] of Object.entries(jobs)) counted[name] = await perRequest(app, job);
    return counted;
  };
  return lab.withNewApp(contender, measure, reach).finally(() => {
    postgres.close();
    redis.close();
  });
}

/** Counts each job alone, and again under load, where requests can share a round trip. */
async function countAll(lab, contenders, jobsFor) {
  const atBothLoads = async (app) =>
    Object.fromEntries(
      Object.entries(await jobsFor(app)).flatMap(([name, job]) => [
        [name, { ...job, connections: 1 }],
        [`${name}, ${CONNECTIONS} connections`, job],
      ]),
    );
  const counted = new Map();
  for (const it of contenders) counted.set(it, await countFor(lab, it, atBothLoads));
  const rows = [...counted].map(([{ name }, counts]) => ({
    '': name,
    ...Object.fromEntries(Object.entries(counts).map(([job, each]) => [job, each.join(' / ')])),
  }));
  return { counted, text: table(rows) };
}

// The first load opens the pool's connections and loads Redis's scripts, which no later one pays for.

export async function roundTrips(lab) {
  const contenders = [UNPROTECTED, POSTGRES, SEPARATE_COMMITS, REDIS, PEER];
  const { counted, text } = await countAll(lab, contenders, async (app) => ({
    'First call': {},
    Replay: await storeKeys(app, 100),
  }));
  const commits = (job) => Math.round(counted.get(POSTGRES)[job][1]);
  assert.deepEqual([commits('First call'), commits('Replay')], [1, 0], `Extra commits:\n${text}`);
  return {
    title: 'Round trips and commits',
    about: `${ABOUT} The unprotected \`save()\` runs in a transaction of its own.`,
    text,
  };
}

export async function stepRoundTrips(lab) {
  const { text } = await countAll(lab, [UNPROTECTED, POSTGRES, DBOS], async (app) => {
    await app.load({ ...STEPS, requests: 100 });
    return { 'Three steps': STEPS };
  });
  return { title: 'Round trips and commits of steps', about: ABOUT, text };
}
