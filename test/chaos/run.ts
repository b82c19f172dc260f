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
const PROGRESS_MS = 30_000;

// Room for a long run's indexes and its audit. Durability stays as Postgres ships it.
const POSTGRES_SETTINGS = { shared_buffers: '512MB', work_mem: '64MB' };

export interface Plan {
  seed: number;
  /** The least number: the load goes on until every fault has struck. */
  operations: number;
  /** How many times each fault strikes. */
  rounds: number;
  processorLatencyMs: number;
  tipsPerOrder: number;
  protection: 'on' | 'off';
}

/** One run under faults, on servers of its own. Prints what happened and returns the audit. */
export async function runChaos(plan: Plan): Promise<Findings> {
  const postgres = await LocalPostgres.start({ settings: POSTGRES_SETTINGS });
  let fleet: Fleet | undefined;
  let workload: Workload | undefined;
  try {
    const { processorLatencyMs } = plan;
    fleet = await startFleet(postgres.url, { proxied: 1, processorLatencyMs });
    workload = new Workload(fleet, plan.seed, plan.protection, plan.tipsPerOrder);
    return await strikeAndAudit(plan, workload, postgres);
  } finally {
    workload?.stop();
    await fleet?.stop();
    await postgres.stop();
  }
}

async function strikeAndAudit(
  plan: Plan,
  workload: Workload,
  postgres: LocalPostgres,
): Promise<Findings> {
  const { samples, proxy } = workload.fleet;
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
  const startedAt = performance.now();
  const seconds = () => (performance.now() - startedAt) / 1_000;
  const print = (news: string) => {
    const [time, count] = [seconds().toFixed(0), String(workload.count)];
    console.log(`${time.padStart(6)} s ${count.padStart(8)} operations: ${news}`);
  };
  const printRate = () => print(`${(workload.count / seconds()).toFixed(0)} a second so far`);

  const progress = setInterval(printRate, PROGRESS_MS);
  await workload
    .runDuring(async () => {
      for (const [index, fault] of schedule.entries()) {
        await workload.reached(spacing * (index + 1));
        await FAULTS[fault]({ sample: samples[random(samples.length)], postgres, proxy, workload });
        struck.add(fault);
        print(fault);
        await restartTheDead();
        await workload.reached(workload.count + RECOVERY_OPERATIONS);
        await restartTheDead();
      }
      await workload.reached(plan.operations);
    })
    .finally(() => clearInterval(progress));

  printRate();
  console.log(`Operations: ${workload.kinds}, abandoned: ${workload.abandoned.length}`);
  console.log(`Faults: ${struck}`);
  console.log(`Tries: ${workload.client.tries}`);
  await restartTheDead();
  workload.client.tries.clear();
  const findings = await audit(workload, postgres.url);
  print('audited');
  console.log(`The audit's tries: ${workload.client.tries}`);
  await restartTheDead();
  return { ...findings, 'no process died by itself': deaths };
}
