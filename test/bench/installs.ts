import { cp, mkdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { install, LIBRARY, nestPackages } from '../support/outside-install.js';

export const PEER_VERSION = '1.0.4';
export const DBOS_VERSION = '5.3.0';

const APP = fileURLToPath(new URL('app', import.meta.url));

async function copyApp(parent) {
  const folder = join(parent, 'bench-app');
  await cp(APP, folder, { recursive: true });
  return { folder };
}

/** The library as it is built now, with no script that would build it again. */
async function copyLibrary(folder) {
  const manifest = JSON.parse(await readFile('package.json', 'utf8'));
  await mkdir(folder);
  await writeFile(join(folder, 'package.json'), JSON.stringify({ ...manifest, scripts: {} }));
  await cp('dist', join(folder, 'dist'), { recursive: true });
  return `file:${folder}`;
}

/** Each is given an empty folder outside the checkout, and resolves to the app's `folder` and `env`. */
export const INSTALLS = {
  checkout: async () => ({ folder: APP }),

  async nest10(workspace) {
    const dependencies = {
      ...nestPackages('10', 'common', 'core', 'platform-express', 'typeorm'),
      '@node-idempotency/nestjs': PEER_VERSION,
      '@node-idempotency/storage-adapter-redis': '1.0.2',
      [LIBRARY]: await copyLibrary(join(workspace, 'library')),
      'class-transformer': '0.5',
      'class-validator': '0.14',
      ioredis: '5',
      pg: '8',
      typeorm: '0.3',
    };
    await install(workspace, { type: 'module', dependencies }, '--install-links');
    return copyApp(workspace);
  },

  async dbos(workspace) {
    await install(workspace, { dependencies: { '@dbos-inc/dbos-sdk': DBOS_VERSION } });
    return { folder: APP, env: { DBOS_INSTALL: join(workspace, 'package.json') } };
  },
};
