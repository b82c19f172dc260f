import { ignore } from '../../core/async.js';
import type { PgClient, PgPool } from './pg.js';

const watchedPools = new WeakSet<PgPool>();
const failures = new WeakMap<PgClient, Error | undefined>();

/**
 * Gives each of the pool's clients an `error` listener for life. pg-pool takes its own away before
 * a promise can hand the client over, and an error in that gap would end the process.
 */
export function watchForFailures(pool: PgPool): void {
  if (watchedPools.has(pool)) return;
  watchedPools.add(pool);
  pool.on('error', ignore);
  pool.on('acquire', (client) => {
    if (failures.has(client)) return;
    failures.set(client, undefined);
    client.on('error', (error) => failures.set(client, failures.get(client) ?? error));
  });
}

export function failureOf(client: PgClient): Error | undefined {
  return failures.get(client);
}
