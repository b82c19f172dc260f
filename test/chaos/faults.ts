import { setTimeout as sleep } from 'node:timers/promises';
import type { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { queryOnce, type LocalPostgres } from '../../libs/local-postgres/src/index.js';
import type { CommitCut, TcpProxy } from '../support/tcp-proxy.js';
import { REQUEST_TIMEOUT_MS } from './fleet.js';
import type { Workload } from './workload.js';

const CUTS_IN_A_ROW = 10;
const MANY_KEYS = 64;
const PATIENCE_MS = 30_000;

const LOCK_CONNECTION = `application_name = 'idempotency locks'
  AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')`;

const WORK_CONNECTION = `application_name NOT IN ('idempotency locks', 'simulated processor')
  AND backend_xid IS NOT NULL`;

const HOLDERS_OF_MANY_KEYS = `
  SELECT FROM pg_locks WHERE locktype = 'advisory'
  GROUP BY pid HAVING count(DISTINCT (classid, objid)) >= ${MANY_KEYS}`;

const RUNNING_CHARGES = `
  SELECT FROM simulated_processor.operations WHERE runs_until > now() + interval '500 ms'`;

interface Targets {
  sample: SampleProcess;
  postgres: LocalPostgres;
  proxy: TcpProxy;
  workload: Workload;
}

/** Each fault breaks something under load, and mends it. */
export const FAULTS: Record<string, (targets: Targets) => Promise<void>> = {
  'app killed': ({ sample }) => sample.restart(),

  // The retries reach the processor while its first calls still run, and it answers 409.
  'app killed during slow charges': async ({ sample, postgres, workload }) => {
    let isCharging = false;
    const clients = Array.from({ length: 10 }, async () => {
      while (!isCharging) await workload.paySlowly(sample.origin);
    });
    const killed = repeatUntilFound('A slow charge', () => queryOnce(postgres.url, RUNNING_CHARGES))
      .finally(() => (isCharging = true))
      .then(() => sample.restart());
    await Promise.all([killed, ...clients]);
  },

  'app frozen briefly': ({ sample }) => freeze(sample, REQUEST_TIMEOUT_MS / 3),

  // Long enough for Postgres to end its transactions, and for other processes to take its keys.
  'app frozen past its timeout': ({ sample }) => freeze(sample, REQUEST_TIMEOUT_MS * 2),

  'app frozen while it holds many keys': async ({ sample, postgres, workload }) => {
    let isFull = false;
    const clients = Array.from({ length: MANY_KEYS * 1.5 }, async () => {
      while (!isFull) await workload.paySlowly(sample.origin);
    });
    const frozen = repeatUntilFound('Holding many keys', () =>
      queryOnce(postgres.url, HOLDERS_OF_MANY_KEYS),
    )
      .finally(() => (isFull = true))
      .then(() => freeze(sample, REQUEST_TIMEOUT_MS * 2));
    await Promise.all([frozen, ...clients]);
  },

  'app shut down': async ({ sample }) => {
    const code = await inTime('A graceful shutdown', sample.server.stop('SIGTERM'));
    if (code !== 0) throw new Error(`A shutdown exited with ${code}:\n${sample.server.output}`);
    await sample.restart();
  },

  'Postgres crashed': async ({ postgres }) => {
    await postgres.crash();
    await postgres.restart();
  },

  'all connections ended': async ({ postgres }) => {
    await queryOnce(
      postgres.url,
      `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
       WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()`,
    );
  },

  [`${CUTS_IN_A_ROW} lock connections ended`]: ({ postgres }) => endSome(postgres, LOCK_CONNECTION),

  [`${CUTS_IN_A_ROW} work connections ended`]: ({ postgres }) => endSome(postgres, WORK_CONNECTION),

  [`${CUTS_IN_A_ROW} cuts before COMMIT`]: ({ proxy }) => cutCommits(proxy, 'before'),

  [`${CUTS_IN_A_ROW} cuts after COMMIT`]: ({ proxy }) => cutCommits(proxy, 'after'),
};

async function freeze({ server }: SampleProcess, durationMs: number): Promise<void> {
  server.signal('SIGSTOP');
  await sleep(durationMs);
  server.signal('SIGCONT');
}

async function cutCommits(proxy: TcpProxy, when: CommitCut): Promise<void> {
  for (let cuts = 0; cuts < CUTS_IN_A_ROW; cuts++) {
    await inTime('A cut at COMMIT', proxy.cutAtCommit(when));
  }
}

/** Ends connections that meet `condition`, one at a time, and leaves all others alone. */
async function endSome({ url }: LocalPostgres, condition: string): Promise<void> {
  const endOne = `
    SELECT pg_terminate_backend(pid) FROM (
      SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND ${condition}
      ORDER BY random() LIMIT 1
    ) chosen`;
  for (let cuts = 0; cuts < CUTS_IN_A_ROW; cuts++) {
    await repeatUntilFound(`Finding a connection with ${condition}`, () => queryOnce(url, endOne));
  }
}

async function repeatUntilFound(what: string, look: () => Promise<unknown[]>): Promise<void> {
  const deadline = Date.now() + PATIENCE_MS;
  do {
    if (Date.now() > deadline) throw new Error(`${what} did not happen within ${PATIENCE_MS} ms`);
    await sleep(50);
  } while ((await look()).length === 0);
}

function inTime<T>(what: string, work: Promise<T>): Promise<T> {
  const late = sleep(PATIENCE_MS, undefined, { ref: false }).then(() => {
    throw new Error(`${what} did not happen within ${PATIENCE_MS} ms`);
  });
  return Promise.race([work, late]);
}
