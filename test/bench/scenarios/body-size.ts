import { sleep } from '../../support/waiting.js';
import { POSTGRES } from '../contenders.js';
import { table, whole } from '../markdown.js';
import { compare } from '../race.js';

const SIZES = { '10 kB': 1e4, '100 kB': 1e5, '1 MB': 1e6 };

/** The most that survives a garbage collection under load, beyond what survives one at rest. */
async function memoryInFlight(lab, { app, job }) {
  const samples = [];
  await app.load({ ...job, durationMs: 3 * lab.plan.turnMs }, async (run) => {
    let isRunning = true;
    const running = run().finally(() => (isRunning = false));
    const sample = async () => {
      while (isRunning) {
        await sleep(100);
        samples.push((await app.ask('memory')).live);
      }
    };
    return (await Promise.all([running, sample()]))[0];
  });
  return Math.max(...samples) - (await app.ask('memory')).live;
}

async function measure(lab, app) {
  const entrants = Object.entries(SIZES).map(([name, bodyBytes]) => ({
    name,
    app,
    job: { bodyBytes },
  }));
  const text = await compare(lab, entrants, { moreRounds: 0.25, longerTurns: 2 });
  const memory = [];
  for (const entrant of entrants) memory.push(await memoryInFlight(lab, entrant));

  const rows = entrants.map(({ name }, i) => ({
    '': name,
    'Most live memory in flight, kB': whole(memory[i] / 1000),
  }));
  return {
    title: 'Larger bodies and answers',
    about: 'First calls on Postgres. The body is a JSON list of line items; the answer repeats it.',
    text: `${text}\n\n${table(rows)}`,
  };
}

export const bodySize = async (lab) => measure(lab, await lab.sharedApp(POSTGRES));
