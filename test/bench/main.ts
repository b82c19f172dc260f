import { Lab } from './lab.js';
import { readPlan } from './plan.js';
import { bodySize } from './scenarios/body-size.js';
import { keySize } from './scenarios/key-size.js';
import { manyKeys } from './scenarios/many-keys.js';
import { pruning } from './scenarios/pruning.js';
import { roundTrips } from './scenarios/round-trips.js';
import * as throughput from './scenarios/throughput.js';
import { undecorated } from './scenarios/undecorated.js';
import { describeSetting } from './setting.js';
import { targetsTable } from './targets.js';

// Those that write gigabytes come last.
const SCENARIOS = {
  'first-call': throughput.firstCall,
  replay: throughput.replay,
  storm: throughput.storm,
  undecorated,
  'peer-first-call': throughput.peerFirstCall,
  'peer-replay': throughput.peerReplay,
  'peer-storm': throughput.peerStorm,
  'round-trips': roundTrips,
  'key-size': keySize,
  'body-size': bodySize,
  pruning,
  'many-keys': manyKeys,
};

const plan = readPlan(Object.keys(SCENARIOS));
const lab = new Lab(plan);
const print = (...paragraphs) => console.log(`${paragraphs.join('\n\n')}\n`);

// Postgres's data can be gigabytes, so Ctrl-C cleans up too.
let stopping;
const stop = () => (stopping ??= lab.stop());
process.once('SIGINT', () => stop().finally(() => process.exit(130)));

try {
  await lab.start();
  print('# Benchmark', await describeSetting(lab));
  if (plan.quick) print('A quick run: its counts are checked, and its speeds mean nothing.');

  const judged = [];
  for (const name of plan.scenarios) {
    const { title, about, text, targets } = await SCENARIOS[name](lab);
    print(`## ${title}`, about, text);
    judged.push(...targets.filter(({ isCount }) => isCount || !plan.quick));
  }
  if (judged.length > 0) print('## Targets', targetsTable(judged));
  print(`Every row count was right. The run took ${Math.round(process.uptime())} s.`);
  // A missed speed is a finding about this machine too; a missed count is a bug.
  if (judged.some(({ isCount, isMet }) => isCount && !isMet)) process.exitCode = 1;
} finally {
  await stop();
}
