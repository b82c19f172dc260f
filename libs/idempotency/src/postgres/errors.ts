import { IdempotencyException, isRetryable, messageOf, unavailable } from '../core/exception.js';

export interface PgError {
  code?: string;
  severity?: string;
  constraint?: string;
  message?: string;
}

export const READ_ONLY = '25006';
/** For a statement of ours, the app has run `DISCARD ALL` or `DEALLOCATE`. */
export const STATEMENT_IS_GONE = '26000';
export const LOCK_NOT_AVAILABLE = '55P03';
/** The `1 / 0` with which a statement of ours stops its pipeline when a condition does not hold. */
export const FENCE = '22012';

/**
 * Serialization failures and deadlocks, lock and statement timeouts, no space, memory or
 * connections, a failing disk, a lost connection, a shutdown, and the timeouts of a transaction.
 */
const TRANSIENT = /^(40001|40003|40P01|55P03|57014|53[0-3]..|58030|08[^P]..|57P0.|25P0[34])$/;

/**
 * A table, column, schema or right is missing, a table is not in a usable state, or a file is lost
 * or corrupt. An operator can mend these, and they are no fault of the request's.
 */
const BROKEN_STORE = /^(3F|42|55|58|XX)/;

interface Wrapper {
  driverError?: unknown;
  meta?: { driverAdapterError?: unknown };
  cause?: unknown;
  originalCode?: string;
}

/** An error and its causes. A data layer keeps the driver's error under a name of its own. */
export function* causesOf(error: unknown): Generator<PgError> {
  for (let depth = 0; typeof error === 'object' && error && depth < 8; depth++) {
    const { driverError, meta, cause, originalCode } = error as Wrapper;
    // Prisma keeps only some of the server's fields.
    yield originalCode ? { severity: 'ERROR', ...error, code: originalCode } : error;
    error = driverError ?? meta?.driverAdapterError ?? cause;
  }
}

/** The SQLSTATE, if the error is the server's own verdict. */
export function sqlState(error: unknown): string | undefined {
  for (const { code, severity } of causesOf(error)) if (severity) return code;
  return undefined;
}

/** pg has given up, and the statement may still be running. */
export function isDriverTimeout(error: unknown): boolean {
  return messageOf(error) === 'Query read timeout';
}

/** Whether the same statement could succeed later. */
export function isTransient(error: unknown): boolean {
  for (const cause of causesOf(error)) {
    if (isRetryable(cause) || isDriverTimeout(cause) || cause.severity === 'FATAL') return true;
    if (cause.severity && typeof cause.code === 'string' && TRANSIENT.test(cause.code)) return true;
  }
  return false;
}

/** What the caller is told when a statement of ours has failed. */
export function refusalOf(what: string, error: unknown): IdempotencyException {
  if (error instanceof IdempotencyException) return error;
  const state = sqlState(error);
  // Another owner has written first, so a retry gets its answer.
  const lostRace =
    state === FENCE || /^idempotency_(keys|steps)_pkey$/.test((error as PgError).constraint ?? '');
  // Only the server's own verdict proves that nothing was committed.
  if (
    !state ||
    state === READ_ONLY ||
    state === STATEMENT_IS_GONE ||
    BROKEN_STORE.test(state) ||
    lostRace ||
    isTransient(error)
  )
    return unavailable(what, error);
  return transactionFailed(error);
}

export function transactionFailed(error: unknown): IdempotencyException {
  if (error instanceof IdempotencyException) return error;
  return new IdempotencyException('idempotency_transaction_failed', messageOf(error), error);
}
