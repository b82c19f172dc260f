import { freePort, ServerProcess } from '../../libs/local-postgres/src/index.js';

/** Runs `node ...args`, an app that listens on loopback at `PORT`, until it is stopped. */
export async function startAppProcess(args, env) {
  const port = await freePort();
  const url = `http://127.0.0.1:${port}`;
  const server = await new ServerProcess(process.execPath, args, {
    env: { ...env, PORT: String(port) },
  }).ready(async () => (await fetch(url)).text());
  return { url, port, server };
}
