import { spawnSync } from 'node:child_process';
import { chown, mkdtemp } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const NOBODY = 65534;

/** Spawn options for servers that refuse to run as root. Empty for any other user. */
export const serverUser = process.getuid?.() === 0 ? { uid: NOBODY, gid: NOBODY } : undefined;

export async function giveToServerUser(path: string): Promise<void> {
  if (serverUser) await chown(path, serverUser.uid, serverUser.gid);
}

/** False for a path under a folder such as /root. */
export function serverUserCanReach(path: string): boolean {
  if (!serverUser) return true;
  const check = ['-c', 'test -x "$0"', path];
  return spawnSync('/bin/sh', check, { ...serverUser, cwd: '/' }).status === 0;
}

/** A new private folder that the server's user owns. */
export async function temporaryFolder(parent: string = tmpdir()): Promise<string> {
  const folder = await mkdtemp(join(serverUserCanReach(parent) ? parent : '/tmp', 'local-server-'));
  await giveToServerUser(folder);
  return folder;
}
