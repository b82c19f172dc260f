import { setTimeout as sleep } from 'node:timers/promises';
import type { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { queryOnce, type LocalPostgres } from '../../libs/local-postgres/src/index.js';
import type { CommitCut, TcpProxy } from '../support/tcp-proxy.js';
import { REQUEST_TIMEOUT_MS } from './fleet.js';

const CUTS_IN_A_ROW = 10;
const PATIENCE_MS = 30_000;

interface Targets {
  sample: SampleProcess;
  postgres: LocalPostgres;
  proxy: TcpProxy;
}

/** Each fault breaks something under load, and mends it. */
export const FAULTS: Record<string, (targets: Targets) => Promise<void>> = {
  'app killed': ({ sample }) => sample.restart(),

  'app frozen briefly': ({ sample }) => freeze(sample, REQUEST_TIMEOUT_MS / 3),

  // Long enough for Postgres to end its transactions, and for other processes to take its keys.
  'app frozen past its timeout': ({ sample }) => freeze(sample, REQUEST_TIMEOUT_MS * 2),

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

function inTime<T>(what: string, work: Promise<T>): Promise<T> {
  const late = sleep(PATIENCE_MS, undefined, { ref: false }).then(() => {
    throw new Error(`${what} did not happen within ${PATIENCE_MS} ms`);
  });
  return Promise.race([work, late]);
}
