import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { cp, mkdir, readdir, readFile, realpath, rm, symlink, writeFile } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { promisify } from 'node:util';
import {
  giveToServerUser,
  serverUser,
  serverUserCanReach,
  temporaryFolder,
} from './server-user.js';

/**
 * Makes `path` a folder that the server's user can use, and returns its real path. Where that user
 * cannot reach it, `path` becomes a link into /var/tmp, which survives a reboot.
 */
export async function lastingFolder(path: string): Promise<string> {
  const folder = resolve(path);
  if (!existsSync(folder)) {
    await mkdir(dirname(folder), { recursive: true });
    await rm(folder, { force: true }); // a link whose target is gone
    if (serverUserCanReach(dirname(folder))) await mkdir(folder, { mode: 0o700 });
    else await symlink(await temporaryFolder('/var/tmp'), folder);
  }
  await giveToServerUser(folder);
  return realpath(folder);
}

/** Creates the superuser's password on first use, and returns the file that holds it. */
export async function passwordIn(folder: string): Promise<{ file: string; text: string }> {
  const file = join(folder, 'password');
  if (!existsSync(file)) {
    await writeFile(file, randomBytes(16).toString('hex'), { mode: 0o600 });
    await giveToServerUser(file);
  }
  return { file, text: await readFile(file, 'utf8') };
}

/** Runs `initdb` unless it has run. With no password file, every local connection is trusted. */
export async function createCluster(
  binaries: string,
  cluster: string,
  passwordFile?: string,
): Promise<void> {
  if (existsSync(join(cluster, 'PG_VERSION'))) return;
  const mode = passwordFile
    ? ['--auth=scram-sha-256', `--pwfile=${passwordFile}`]
    : ['--auth=trust', '--no-sync'];
  await promisify(execFile)(
    join(binaries, 'initdb'),
    ['-D', cluster, '-U', 'postgres', '-E', 'UTF8', '--locale=C', ...mode],
    { ...serverUser, cwd: dirname(cluster) },
  );
}

/** Copies a stopped cluster, and marks the copy to start as a standby. */
export async function copyAsStandby(cluster: string, copy: string): Promise<void> {
  await cp(cluster, copy, { recursive: true });
  await writeFile(join(copy, 'standby.signal'), '');
  for (const entry of ['.', ...(await readdir(copy, { recursive: true }))]) {
    await giveToServerUser(join(copy, entry));
  }
}
