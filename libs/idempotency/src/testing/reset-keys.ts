import type { INestApplicationContext } from '@nestjs/common';
import { engineOf } from './engine-of.js';

/** For use between tests. Deletes every key and unfinished operation, and restores dropped tables. */
export async function resetKeys(app: INestApplicationContext): Promise<void> {
  const engine = engineOf(app, 'resetKeys()');
  const store = (await engine.store()) as { reset?(): Promise<void> };
  if (!store.reset) throw new Error('resetKeys() works on Postgres and on MemoryStore only.');
  await engine.activity.idle();
  await store.reset();
}
