import { execFile } from 'node:child_process';
import { existsSync } from 'node:fs';
import { cp, mkdir, mkdtemp, readdir, symlink, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { promisify } from 'node:util';

export const LIBRARY = 'nestjs-idempotency-keys';

// `npm run` exports the checkout's settings and puts its tools on the PATH. A user has neither.
const usersEnvironment = {
  ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith('npm_'))),
  PATH: process.env.PATH.replace(/[^:]*node_modules[^:]*:/g, ''),
};

/** Resolves to what the command printed. A failure quotes it. */
export async function run(cwd, command, ...args) {
  try {
    const options = { cwd, env: usersEnvironment, maxBuffer: Infinity };
    return (await promisify(execFile)(command, args, options)).stdout;
  } catch (error) {
    throw new Error(`${error.message}\n${error.stdout}`, { cause: error });
  }
}

export const outsideFolder = () => mkdtemp(join(tmpdir(), 'outside-install-'));

/** Copies what git would see of the working tree, so that packing leaves the checkout's dist/ alone. */
export async function copyCheckout(folder) {
  const listing = await run('.', 'git', 'ls-files', '-z', '-co', '--exclude-standard');
  for (const file of listing.split('\0').filter(existsSync)) await cp(file, join(folder, file));
  await symlink(resolve('node_modules'), join(folder, 'node_modules'));
  return folder;
}

/** Resolves to the tarball's path. */
export async function pack(checkout) {
  await run(checkout, 'npm', 'pack');
  const files = await readdir(checkout);
  return join(
    checkout,
    files.find((file) => file.endsWith('.tgz')),
  );
}

/** A plain `npm install`: npm itself refuses it if a peer range does not fit. */
export async function install(folder, manifest, ...flags) {
  await mkdir(folder, { recursive: true });
  const quiet = { private: true, scarfSettings: { enabled: false } };
  await writeFile(join(folder, 'package.json'), JSON.stringify({ ...quiet, ...manifest }));
  await run(folder, 'npm', 'install', '--prefer-offline', '--no-audit', '--no-fund', ...flags);
}

export const nestPackages = (version, ...names) =>
  Object.fromEntries(names.map((name) => [`@nestjs/${name}`, version]));
