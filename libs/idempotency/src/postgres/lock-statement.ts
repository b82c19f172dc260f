import type { RecordId } from '../core/store.js';
import type { Statement } from '../transaction/batch.js';
import { keyLock } from './lock-id.js';

/** Postgres ends a frozen app's transaction this long after a live app would have. */
const SERVER_TIMEOUT_MARGIN_MS = 1_000;

export const CHECK_CLIENT = `set_config('client_connection_check_interval', '1000', true)`;

export type LockStatement = (id: RecordId | undefined, timeoutMs: number) => Statement;

/** Tries a key's lock. The settings make Postgres free it if the app is frozen, cut off or killed. */
export function lockStatement(checksClient: boolean): LockStatement {
  const inMidStatement = checksClient ? CHECK_CLIENT : `set_config('statement_timeout', $1, true)`;
  const settings = `set_config('idle_in_transaction_session_timeout', $1, true), ${inMidStatement}`;
  const withKey = `SELECT pg_try_advisory_xact_lock($2), ${settings}`;
  return (id, timeoutMs) => {
    const serverTimeout = String(timeoutMs + SERVER_TIMEOUT_MARGIN_MS);
    return id ? [withKey, serverTimeout, keyLock(id)] : [`SELECT ${settings}`, serverTimeout];
  };
}
