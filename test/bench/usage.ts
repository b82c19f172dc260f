import { readFile } from 'node:fs/promises';
import { sum } from './statistics.js';

/** Runs a job, and adds to its result the CPU time that it took and the bytes that it promoted. */
export async function loadWithUsage(app, job) {
  return app.load(job, async (run) => {
    const before = await postgresMicros(app);
    await app.ask('usage/start');
    const result = await run();
    const usage = await app.ask('usage/stop');
    const after = await postgresMicros(app);
    const spent = [...after].map(([pid, micros]) => micros - (before.get(pid) ?? 0));
    return { ...result, ...usage, postgresMicros: after.size > 0 ? sum(spent) : NaN };
  });
}

/** By process: those that serve the app's database, and the server's own. Empty off Linux. */
async function postgresMicros(app) {
  const backends = await app.sql(
    `SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()
       AND (datname = current_database() OR datname IS NULL) AND backend_type <> 'autovacuum worker'`,
  );
  const micros = new Map();
  for (const { pid } of backends) {
    const nanos = await readFile(`/proc/${pid}/schedstat`, 'utf8').then(parseInt, () => undefined);
    if (nanos) micros.set(pid, nanos / 1000);
  }
  return micros;
}
