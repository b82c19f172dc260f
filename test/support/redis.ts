import { rm } from 'node:fs/promises';
import { Redis } from 'ioredis';
import { freePort, ServerProcess, temporaryFolder } from '../../libs/local-postgres/src/index.js';

/** A private Redis with the settings that docs/stores.md asks for. `settings` are as in redis.conf. */
export async function startRedis(settings = {}) {
  const [port, folder] = [await freePort(), await temporaryFolder()];
  const all = { bind: '127.0.0.1', port, dir: folder, save: '', appendonly: 'yes', ...settings };
  const args = Object.entries(all).flatMap(([name, value]) =>
    [`--${name}`, value].flat().map(String),
  );
  const clients = [];
  let server;

  const redis = {
    port,
    url: `redis://127.0.0.1:${port}`,
    /** A client that is disconnected when the server is stopped. */
    connect(options) {
      const client = new Redis(port, '127.0.0.1', { retryStrategy: () => 50, ...options });
      clients.push(client.on('error', () => {}));
      return client;
    },
    async start() {
      const probe = redis.connect({ lazyConnect: true, retryStrategy: () => null });
      server = await new ServerProcess('redis-server', args).ready(() => probe.connect());
      probe.disconnect();
    },
    kill: () => server.abort(),
    signal: (signal) => server.signal(signal),
    async stop() {
      for (const client of clients) if (client.status !== 'end') client.disconnect();
      await server.abort();
      await rm(folder, { recursive: true });
    },
  };
  await redis.start();
  return redis;
}

/** One server and one client for the enclosing `describe`. The result fills in at start. */
export function useRedis() {
  const redis = {};
  beforeAll(async () => {
    Object.assign(redis, await startRedis());
    redis.client = redis.connect();
  });
  afterAll(() => redis.stop?.());
  return redis;
}
