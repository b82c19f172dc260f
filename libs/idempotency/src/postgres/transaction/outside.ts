import { unavailable } from '../../core/exception.js';
import { enterScope } from '../../core/scope.js';
import { LOCK_NOT_AVAILABLE, refusalOf, sqlState } from '../errors.js';
import { TransactionContext } from './transaction-context.js';
import {
  OUTSIDE_LOCK_TIMEOUT_MS,
  type StoreContext,
  RequestTransaction,
} from './request-transaction.js';

/**
 * Runs `work` in a second transaction on another connection; only there can a lock timeout be set
 * behind PgBouncer. It commits even if `work` throws, as plain statements on the pool would have.
 */
export async function runOutside<T>(shared: StoreContext, work: () => T | Promise<T>): Promise<T> {
  const place = TransactionContext.current(shared);
  // Code that is outside already needs a further transaction only to leave an inner one.
  if (!place || (place.workspace.inside && !place.frame.level)) return work();
  const request = place.workspace;
  const { isConnected, isBusy, terms } = request.transaction;
  if (isConnected && shared.pool.size < 2) {
    throw new Error('outsideTransaction() needs a poolSize of at least 2.');
  }
  const { isolationLevel } = shared.serverInfo;
  const isSecond = isConnected || isBusy || terms.isSecond;
  const workspace = new RequestTransaction(shared, { ...terms, isolationLevel, isSecond }, request);
  const { root } = workspace.stack;
  const timer = setTimeout(() => void workspace.end('aborted'), terms.timeoutMs);
  try {
    const [outcome] = await Promise.allSettled([
      enterScope(new TransactionContext(workspace, root), async () => work()),
    ]);
    await workspace.prepare(root, true);
    await workspace.commit([], true).catch((error: unknown) => {
      throw refusalOf('outsideTransaction() is not certainly committed', error);
    });
    await workspace.end('ended');
    if (outcome.status === 'fulfilled') return outcome.value;
    if (sqlState(outcome.reason) !== LOCK_NOT_AVAILABLE) throw outcome.reason;
    // The holder may be another request, so this is worth a retry and must not be stored.
    throw unavailable(
      `outsideTransaction() gave up after ${OUTSIDE_LOCK_TIMEOUT_MS} ms on a lock that its own request may hold`,
      outcome.reason,
    );
  } finally {
    clearTimeout(timer);
    await workspace.end('aborted');
  }
}
