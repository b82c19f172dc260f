import { Lab } from './lab.js';
import { readPlan } from './plan.js';
import { bodySize } from './scenarios/body-size.js';
import { keySize } from './scenarios/key-size.js';
import { layers } from './scenarios/layers.js';
import { manyKeys } from './scenarios/many-keys.js';
import { pruning } from './scenarios/pruning.js';
import { readHeavy, realistic } from './scenarios/realistic.js';
import { roundTrips, stepRoundTrips } from './scenarios/round-trips.js';
import { sealing } from './scenarios/sealing.js';
import { slow, slowSteps } from './scenarios/slow.js';
import { steps } from './scenarios/steps.js';
import * as throughput from './scenarios/throughput.js';
import { undecorated } from './scenarios/undecorated.js';
import { describeSetting } from './setting.js';

const USUAL = {
  'first-call': throughput.firstCall,
  replay: throughput.replay,
  'peer-first-call': throughput.peerFirstCall,
  'peer-replay': throughput.peerReplay,
  slow,
  realistic,
  'read-heavy': readHeavy,
  'slow-steps': slowSteps,
  steps,
  'step-round-trips': stepRoundTrips,
  sealing,
  'round-trips': roundTrips,
  undecorated,
  layers,
  storm: throughput.storm,
  'peer-storm': throughput.peerStorm,
  'key-size': keySize,
  'body-size': bodySize,
};
const LARGE = { pruning, 'many-keys': manyKeys };

const plan = readPlan(Object.keys(USUAL), Object.keys(LARGE));
const lab = new Lab(plan);
const print = (...paragraphs) => console.log(`${paragraphs.join('\n\n')}\n`);

// Postgres's data can be gigabytes, so a signal cleans up too.
let stopping;
const stop = () => (stopping ??= lab.stop());
for (const signal of ['SIGINT', 'SIGTERM']) {
  process.on(signal, () => stop().finally(() => process.exit(130)));
}

try {
  await lab.start();
  print('# Benchmark', await describeSetting(lab));
  if (plan.quick) print('A quick run: its counts are checked, and its speeds mean nothing.');

  const failed = [];
  for (const name of plan.scenarios) {
    if (stopping) break;
    try {
      const { title, about, text } = await (USUAL[name] ?? LARGE[name])(lab);
      print(`## ${title}`, about, text);
    } catch (error) {
      // The other scenarios are still worth their figures.
      failed.push(name);
      console.error(`The scenario ${name} failed:`, error);
    }
  }
  const verdict = failed.length ? `Failed: ${failed.join(', ')}.` : 'Every row count was right.';
  print(`${verdict} The run took ${Math.round(process.uptime())} s.`);
  if (failed.length) process.exitCode = 1;
} finally {
  await stop();
}
