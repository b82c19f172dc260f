import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { connect } from 'node:net';
import { freePort, ServerProcess, temporaryFolder } from '../../libs/local-postgres/src/index.js';

/** A private Redis on loopback. `settings` are as in redis.conf. */
export async function startRedis(settings = {}) {
  const port = await freePort();
  const dir = await temporaryFolder();
  const flags = Object.entries({ bind: '127.0.0.1', port, dir, save: '', ...settings });
  const server = await new ServerProcess(
    'redis-server',
    flags.flatMap(([name, value]) => [`--${name}`, String(value)]),
  ).ready(async () => {
    const socket = connect(port, '127.0.0.1');
    await once(socket, 'connect');
    socket.destroy();
  });

  return {
    url: `redis://127.0.0.1:${port}`,
    async stop() {
      await server.abort();
      await rm(dir, { recursive: true });
    },
  };
}
