import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { table, whole } from './markdown.js';
import { median, sum } from './statistics.js';

const FOLDER = '.data/profiles';

let profilesWritten = 0;

/** Extra turns after the timed ones, so that profiling touches no ratio. Needs Linux's /proc. */
export async function profile(lab, entrants) {
  const rows = await cpuRows(lab, entrants);
  const summaries = [];
  await mkdir(FOLDER, { recursive: true });
  for (const { name, app, job } of entrants) {
    const longJob = { ...job, durationMs: 6 * lab.plan.turnMs };
    const { sent, cpuProfile } = await app.load(longJob, async (run) => {
      await app.ask('profile/start');
      return { ...(await run()), cpuProfile: await app.ask('profile/stop') };
    });
    const file = `${FOLDER}/${++profilesWritten}-${name.replace(/\W+/g, '-')}.cpuprofile`;
    await writeFile(file, JSON.stringify(cpuProfile));
    summaries.push(
      `Self time of "${name}", from ${file}:`,
      selfTimes(cpuProfile, sent, 'Package', packageOf, 12),
      selfTimes(cpuProfile, sent, 'Function', functionOf, 25),
    );
  }
  return [table(rows), ...summaries];
}

/** Medians of interleaved rounds, as for the speeds. */
async function cpuRows(lab, entrants) {
  const turns = entrants.map(() => []);
  for (let round = 0; round < lab.plan.rounds / 2; round++) {
    for (const [i, { app, job }] of entrants.entries()) {
      turns[i].push(await cpuPerRequest(lab, app, { ...job, durationMs: 2 * lab.plan.turnMs }));
    }
  }
  return turns.map((own, i) => ({
    'CPU µs per request': entrants[i].name,
    ...Object.fromEntries(
      Object.keys(own[0]).map((name) => [name, whole(median(own.map((turn) => turn[name])))]),
    ),
  }));
}

async function cpuPerRequest(lab, app, job) {
  const backends = await app.sql(
    `SELECT pid FROM pg_stat_activity
     WHERE (datname = current_database() OR datname IS NULL) AND backend_type <> 'autovacuum worker'`,
  );
  const processes = {
    App: [await app.ask('pid')],
    Postgres: backends.map(({ pid }) => pid),
    Redis: [/process_id:(\d+)/.exec(await lab.redis.info('server'))[1]],
    Generator: [lab.generator.pid],
  };
  const readAll = () =>
    Promise.all(
      Object.values(processes).map(async (pids) => sum(await Promise.all(pids.map(cpuMicros)))),
    );
  const { sent, before, after } = await app.load(job, async (run) => ({
    before: await readAll(),
    ...(await run()),
    after: await readAll(),
  }));
  return Object.fromEntries(
    Object.keys(processes).map((name, i) => [name, (after[i] - before[i]) / sent]),
  );
}

/** User and system time, which /proc counts in hundredths of a second. */
async function cpuMicros(pid) {
  const fields = (await readFile(`/proc/${pid}/stat`, 'utf8')).split(') ')[1].split(' ');
  return (Number(fields[11]) + Number(fields[12])) * 10_000;
}

function packageOf({ url, functionName }) {
  if (!url) return functionName.startsWith('(') ? functionName : '(native)';
  if (url.startsWith('node:')) return url.replace('internal/', '').split('/')[0];
  const name = /.*node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(url)?.[1];
  return name ?? (url.includes('/dist/esm/') ? 'nestjs-idempotency-keys' : '(the app)');
}

function functionOf(frame) {
  const place = frame.url && `${frame.url.split('/').at(-1)}:${frame.lineNumber + 1}`;
  return `${frame.functionName || '(anonymous)'}, ${packageOf(frame)} ${place}`;
}

function selfTimes({ nodes, samples, timeDeltas }, requests, heading, groupOf, limit) {
  const groups = new Map(nodes.map(({ id, callFrame }) => [id, groupOf(callFrame)]));
  const micros = new Map();
  samples.forEach((id, index) => {
    micros.set(groups.get(id), (micros.get(groups.get(id)) ?? 0) + timeDeltas[index]);
  });
  const total = sum(timeDeltas);
  const largest = [...micros].sort(([, a], [, b]) => b - a).slice(0, limit);
  return table(
    largest.map(([group, time]) => ({
      [heading]: group,
      'µs per request': (time / requests).toFixed(1),
      '%': ((100 * time) / total).toFixed(1),
    })),
  );
}
