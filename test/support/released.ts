import { execFile } from 'node:child_process';
import { existsSync } from 'node:fs';
import { copyFile, mkdir, mkdtemp, rename, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { freePort } from '../../libs/local-postgres/src/index.js';
import { startAppProcess } from './app-process.js';
import { send } from './http-client.js';

/** The last release. What it stored is format 2. */
export const RELEASE = '2d9ee50365d37c1cf17179e2cbd90e4a3d95d001';

const FOLDER = resolve('build/released', RELEASE);
const APP = 'build/test/support/released.app.js';
const run = promisify(execFile);

/**
 * Builds the release from git's history, once, and resolves to its folder. A program in there gets
 * the release by the library's name, and every other package from this checkout.
 */
export async function buildRelease() {
  if (existsSync(FOLDER)) return FOLDER;
  await mkdir('build/released', { recursive: true });
  const draft = await mkdtemp(`${FOLDER}-`);
  try {
    const archive = join(draft, 'source.tar');
    const paths = ['package.json', 'tsconfig.json', 'libs/idempotency'];
    await run('git', ['archive', '--output', archive, RELEASE, ...paths]).catch((cause) => {
      const advice = 'In a shallow clone, run `git fetch --unshallow`.';
      throw new Error(`This needs git, and commit ${RELEASE} in its history. ${advice}`, { cause });
    });
    await run('tar', ['-xf', archive, '-C', draft]);
    const project = join(draft, 'libs/idempotency/tsconfig.lib.json');
    const flags = ['--declaration', 'false', '--noResolve'];
    await run(process.execPath, ['node_modules/typescript/bin/tsc', '-p', project, ...flags]);
    await rename(draft, FOLDER).catch((error) => {
      // Another test file may have got there first.
      if (!existsSync(FOLDER)) throw error;
    });
    return FOLDER;
  } finally {
    await rm(draft, { recursive: true, force: true });
  }
}

/** Starts released.app.ts on the release. See `start` for the settings. */
export async function startReleased(settings) {
  const program = join(await mkdtemp(join(await buildRelease(), 'app-')), 'main.js');
  await copyFile(APP, program);
  return start(program, settings).finally(() => rm(join(program, '..'), { recursive: true }));
}

/** Starts the same app on this checkout's library, as last built. */
export const startCurrent = (settings) => start(APP, settings);

/** The host is part of a fingerprint, so every instance must be called by the same name. */
export const SAME_HOST = { host: 'api.test' };

/** Keys go to `redisUrl` if there is one, else to `database`. `options` are the module's, as JSON. */
async function start(program, { database, redisUrl, options }) {
  const messagePort = await freePort();
  const settings = { databaseUrl: database?.url, redisUrl, options, messagePort };
  const { url, server } = await startAppProcess([program, JSON.stringify(settings)], {});
  const post = (path, request) =>
    send(url + path, { ...request, headers: { ...SAME_HOST, ...request?.headers } });
  return {
    url,
    server,
    messagePort,
    post,
    /** How many handlers have started, and how many are being held. */
    state: async () => (await post('/state')).json,
    /** Lets the held handlers go on. */
    resume: () => post('/resume'),
    stop: () => server.abort(),
  };
}
