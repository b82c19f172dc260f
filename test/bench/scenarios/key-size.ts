import { POSTGRES, REDIS } from '../contenders.js';
import { table, whole } from '../markdown.js';

export async function keySize(lab) {
  const job = { requests: lab.plan.sizedKeys };
  const [postgres] = await lab.withNewApp(POSTGRES, async (app) => {
    await app.load(job);
    return app.sql(
      `SELECT pg_table_size('idempotency_keys') / count(*) AS rows,
              pg_indexes_size('idempotency_keys') / count(*) AS indexes,
              avg(length(body)) AS answer
       FROM idempotency_keys`,
    );
  });

  const [app] = await lab.sharedApps(REDIS);
  const usedMemory = async () =>
    Number(/used_memory:(\d+)/.exec(await lab.redis.info('memory'))[1]);
  await lab.redis.flushall('SYNC');
  const before = await usedMemory();
  await app.load(job);
  const redis = ((await usedMemory()) - before) / job.requests;

  const bytes = {
    'Postgres, table': postgres.rows,
    'Postgres, indexes': postgres.indexes,
    'Redis, memory': redis,
  };
  return {
    title: 'Bytes per key',
    about: `${whole(job.requests)} UUID keys, with answers of ${whole(postgres.answer)} bytes.`,
    text: table(Object.entries(bytes).map(([where, size]) => ({ '': where, Bytes: whole(size) }))),
  };
}
