import { unavailable } from '../../core/exception.js';
import { enterScope } from '../../core/scope.js';
import { LOCK_NOT_AVAILABLE, refusalOf, sqlState } from '../errors.js';
import type { StoreContext } from '../store-context.js';
import { OUTSIDE_LOCK_TIMEOUT_MS } from './terms.js';
import { TransactionContext } from './transaction-context.js';

/**
 * Runs `work` in a second transaction on another connection; only there can a lock timeout be set
 * behind PgBouncer. It commits even if `work` throws, as plain statements on the pool would have.
 */
export async function runOutside<T>(store: StoreContext, work: () => T | Promise<T>): Promise<T> {
  const context = TransactionContext.current(store);
  if (!context) return work();
  const request = context.transaction;
  // Code that is outside already needs a further transaction only to leave an inner one.
  if (request.terms.purpose === 'outside' && !context.frame.level) return work();
  if (request.lazy.hasBegun && store.pool.size < 2) {
    throw new Error('outsideTransaction() needs a poolSize of at least 2.');
  }
  const outside = request.fork('outside', context.frame);
  const { root } = outside.stack;
  const timer = setTimeout(() => void outside.end('rolled back'), outside.terms.timeoutMs);
  try {
    const [outcome] = await Promise.allSettled([
      enterScope(new TransactionContext(outside, root), async () => work()),
    ]);
    await outside.prepare(root, 'request');
    await outside.commit([], true).catch((error: unknown) => {
      throw refusalOf('outsideTransaction() is not certainly committed', error);
    });
    await outside.end('committed');
    if (outcome.status === 'fulfilled') return outcome.value;
    if (sqlState(outcome.reason) !== LOCK_NOT_AVAILABLE) throw outcome.reason;
    // The holder may be another request, so this is worth a retry and must not be stored.
    throw unavailable(
      `outsideTransaction() gave up after ${OUTSIDE_LOCK_TIMEOUT_MS} ms on a lock that its own request may hold`,
      outcome.reason,
    );
  } finally {
    clearTimeout(timer);
    await outside.end('rolled back');
  }
}
