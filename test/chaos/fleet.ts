import { randomBytes } from 'node:crypto';
import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { issueApiKey } from '../../apps/payments/src/merchants/add-merchant.js';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { TcpProxy } from '../support/tcp-proxy.js';

export const WEBHOOK_SECRET = 'chaos';
export const REQUEST_TIMEOUT_MS = 3_000;

const SERVER = 'build/test/chaos/server.js';

// Short enough for resuming to meet clients that are still retrying.
const RESUME_AFTER_MS = 2_000;

/** Three processes of the payments sample. */
export interface Fleet {
  samples: SampleProcess[];
  proxy: TcpProxy;
  apiKeys: string[];
  stop(): Promise<void>;
}

/** `proxied` of the processes reach Postgres through the proxy, which costs processor time. */
export async function startFleet(
  databaseUrl: string,
  { proxied = 3, processorLatencyMs = 0 } = {},
): Promise<Fleet> {
  const proxy = await TcpProxy.start(databaseUrl);
  const env = {
    ENCRYPTION_KEYS: randomBytes(32).toString('base64'),
    PROCESSOR_WEBHOOK_SECRET: WEBHOOK_SECRET,
    PROCESSOR_LATENCY_MS: String(processorLatencyMs),
    RESUME_AFTER_MS: String(RESUME_AFTER_MS),
    REQUEST_TIMEOUT_MS: String(REQUEST_TIMEOUT_MS),
  };
  const samples = await Promise.all(
    [1, 2, 3].map((n) =>
      SampleProcess.start({ ...env, DATABASE_URL: n <= proxied ? proxy.url : databaseUrl }, SERVER),
    ),
  );
  await queryOnce(databaseUrl, 'CREATE TABLE tips (id bigserial, reference text, amount int)');
  const apiKeys = await Promise.all(['Ash', 'Birch'].map((name) => issueApiKey(databaseUrl, name)));
  return {
    samples,
    proxy,
    apiKeys,
    async stop() {
      await Promise.all(samples.map(({ server }) => server.abort()));
      await proxy.stop();
    },
  };
}
