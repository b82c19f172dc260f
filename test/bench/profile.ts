import { mkdir, writeFile } from 'node:fs/promises';
import { table } from './markdown.js';
import { sum } from './statistics.js';

const FOLDER = '.data/profiles';

let profilesWritten = 0;

/** Extra turns after the timed ones, so that profiling touches no ratio. */
export async function profile(lab, entrants) {
  const summaries = [];
  await mkdir(FOLDER, { recursive: true });
  for (const { name, runs } of entrants) {
    const [{ app, job }] = runs;
    const longJob = { ...job, durationMs: 9 * lab.plan.turnMs };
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
  return summaries;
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
