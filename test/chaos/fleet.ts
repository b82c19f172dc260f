import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { issueApiKey } from '../../apps/payments/src/merchants/add-merchant.js';
import { TcpProxy } from '../support/tcp-proxy.js';

export const WEBHOOK_SECRET = 'chaos';
export const REQUEST_TIMEOUT_MS = 3_000;

/** Three processes of the payments sample, which reach Postgres through a proxy. */
export interface Fleet {
  samples: SampleProcess[];
  proxy: TcpProxy;
  apiKeys: string[];
  stop(): Promise<void>;
}

export async function startFleet(databaseUrl: string): Promise<Fleet> {
  const proxy = await TcpProxy.start(databaseUrl);
  const env = {
    DATABASE_URL: proxy.url,
    PROCESSOR_WEBHOOK_SECRET: WEBHOOK_SECRET,
    REQUEST_TIMEOUT_MS: String(REQUEST_TIMEOUT_MS),
  };
  const samples = await Promise.all([1, 2, 3].map(() => SampleProcess.start(env)));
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
