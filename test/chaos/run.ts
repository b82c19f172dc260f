import { LocalPostgres } from '../../libs/local-postgres/src/index.js';
import { audit } from './audit.js';
import type { Findings } from './books.js';
import { FAULTS } from './faults.js';
import { startFleet, type Fleet } from './fleet.js';
import { seededRandom, shuffled } from './random.js';
import { Tally } from './tally.js';
import { Workload } from './workload.js';

// Between two faults, so that each meets a working system.
const RECOVERY_OPERATIONS = 50;

export interface Plan {
  seed: number;
  /** The least number: the load goes on until every fault has struck. */
  operations: number;
  /** How many times each fault strikes. */
  rounds: number;
  protection: 'on' | 'off';
}

/** One run under faults, on servers of its own. Prints what happened and returns the audit. */
export async function runChaos(plan: Plan): Promise<Findings> {
  const postgres = await LocalPostgres.start();
  let fleet: Fleet | undefined;
  try {
    fleet = await startFleet(postgres.url);
    return await strikeAndAudit(plan, fleet, postgres);
  } finally {
    await fleet?.stop();
    await postgres.stop();
  }
}

async function strikeAndAudit(
  plan: Plan,
  fleet: Fleet,
  postgres: LocalPostgres,
): Promise<Findings> {
  const { samples, proxy } = fleet;
  const workload = new Workload(fleet, plan.seed, plan.protection);
  const random = seededRandom(plan.seed, 'faults');
  const schedule = Array.from({ length: plan.rounds }, () =>
    shuffled(Object.keys(FAULTS), random),
  ).flat();
  const spacing = plan.operations / (schedule.length + 1);
  const struck = new Tally();
  const deaths: string[] = [];
  const restartTheDead = async () => {
    for (const sample of samples.filter(({ server }) => !server.running)) {
      deaths.push(sample.server.output.slice(-1_500));
      await sample.restart();
    }
  };

  await workload.runDuring(async () => {
    for (const [index, fault] of schedule.entries()) {
      await workload.reached(spacing * (index + 1));
      await FAULTS[fault]({ sample: samples[random(samples.length)], postgres, proxy });
      struck.add(fault);
      console.log(`  ${String(workload.operations.length).padStart(6)} operations: ${fault}`);
      await restartTheDead();
      await workload.reached(workload.operations.length + RECOVERY_OPERATIONS);
      await restartTheDead();
    }
    await workload.reached(plan.operations);
  });

  const kinds = new Tally();
  for (const { kind } of workload.operations) kinds.add(kind);
  console.log(`Operations: ${workload.operations.length} (${kinds})`);
  console.log(`Faults: ${struck}`);
  console.log(`Tries: ${workload.client.tries}`);
  const findings = await audit(workload, postgres.url);
  await restartTheDead();
  return { ...findings, 'no process died by itself': deaths };
}
