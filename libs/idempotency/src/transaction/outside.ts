import { enterScope } from '../core/scope.js';
import { unavailable } from '../core/exception.js';
import type { DataSourceJoin } from './data-source-join.js';
import { pgError } from './pg.js';
import type { Pool } from './pool.js';
import { RequestTransaction, type TransactionTerms } from './request-transaction.js';

/** Postgres sees no deadlock when a request waits for a statement that waits for that request. */
const LOCK_TIMEOUT_MS = 2_000;
const LOCK_NOT_AVAILABLE = '55P03';

/**
 * Runs `work` in a second transaction on another connection; only there can a lock timeout be set
 * behind PgBouncer. It commits even if `work` throws, as plain statements on the pool would have.
 */
export async function runOutside<T>(
  join: DataSourceJoin,
  pool: Pool,
  terms: TransactionTerms,
  work: () => T | Promise<T>,
): Promise<T> {
  const request = join.currentFrame()?.transaction;
  if (!request || request.terms.isOutside) return work();
  if (pool.size < 2) throw new Error('outsideTransaction() needs a poolSize of at least 2.');

  const lease = await pool.lease(terms.timeoutMs).catch((error: unknown) => {
    throw unavailable('outsideTransaction() could not connect', error);
  });
  const transaction = new RequestTransaction(join, lease, { ...terms, isOutside: true });
  const timer = setTimeout(() => void transaction.abort(), terms.timeoutMs);
  try {
    await transaction.send([
      [`BEGIN ISOLATION LEVEL ${terms.isolationLevel}`],
      [`SET LOCAL lock_timeout = ${LOCK_TIMEOUT_MS}`],
      [`SET LOCAL idle_in_transaction_session_timeout = ${terms.timeoutMs}`],
    ]);
    return await enterScope(transaction.root, async () => {
      const [outcome] = await Promise.allSettled([(async () => work())()]);
      if (outcome.status === 'rejected' && transaction.queue.aborted) throw outcome.reason;
      await transaction.prepare(transaction.root);
      await transaction.commit([], true);
      if (outcome.status === 'rejected') throw outcome.reason;
      return outcome.value;
    });
  } catch (cause) {
    const wasLost = !!lease.lost;
    await transaction.abort();
    if (wasLost) throw unavailable('outsideTransaction() lost its connection', cause);
    if (pgError(cause).code !== LOCK_NOT_AVAILABLE) throw cause;
    // The holder may be another request, so this is worth a retry and must not be stored.
    throw unavailable(
      `outsideTransaction() gave up after ${LOCK_TIMEOUT_MS} ms on a lock that its own request may hold`,
      cause,
    );
  } finally {
    clearTimeout(timer);
  }
}
