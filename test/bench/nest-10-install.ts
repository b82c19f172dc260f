import { cp } from 'node:fs/promises';
import { join } from 'node:path';
import { copyCheckout, install, LIBRARY, nestPackages, pack } from '../support/outside-install.js';

export const PEER_VERSION = '1.0.4';

/** Puts the app, the packed library and the peer on Nest 10. Resolves to the app's folder. */
export async function installOnNest10(workspace, appFolder) {
  const folder = join(workspace, 'nest-10');
  await install(folder, {
    type: 'module',
    dependencies: {
      ...nestPackages('10', 'common', 'core', 'platform-express', 'typeorm'),
      '@node-idempotency/nestjs': PEER_VERSION,
      '@node-idempotency/storage-adapter-redis': '1.0.2',
      [LIBRARY]: await pack(await copyCheckout(join(workspace, 'checkout'))),
      ioredis: '5',
      pg: '8',
      typeorm: '0.3',
    },
  });
  await cp(appFolder, join(folder, 'app'), { recursive: true });
  return join(folder, 'app');
}
