import type { Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';

/** Postgres ends a frozen app's transaction this long after a live app would have. */
export const SERVER_TIMEOUT_MARGIN_MS = 1_000;

/** The id of an advisory lock in `pg_locks`. */
const LOCK_ID = '(classid::bigint << 32 | objid::bigint)';
const ADVISORY = `locktype = 'advisory' AND objsubid = 1 AND granted`;

// A running key is locked in shared mode, by the lock connection and by its own transaction, so it
// stays locked while either lives. Whoever wants to run it must first win the exclusive lock.

// The setting keeps the plan of the lookup that follows right for a table of any size.
const TRY_KEYS = prepared(`
  SELECT (pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool)::text,
    array_to_string(ARRAY(
      SELECT CASE WHEN is_covered THEN pg_try_advisory_lock_shared(id)
        WHEN NOT pg_try_advisory_lock(id) THEN false
        WHEN pg_advisory_lock_shared(id)::text = '' THEN pg_advisory_unlock(id) END::int
      FROM unnest($1::bigint[], $2::bool[]) AS wanted(id, is_covered)), ''),
    set_config('enable_seqscan', 'off', true)`);

const UNLOCK_KEYS = prepared(
  'SELECT count(pg_advisory_unlock_shared(id))::text FROM unnest($1::bigint[]) AS id',
);

/**
 * Gives whether the server is read-only, and a 1 or a 0 for each lock. A covered key is locked
 * already by a transaction of ours.
 */
export function tryKeys(wanted: { lock: string; isCovered: boolean }[]): Statement {
  return [
    TRY_KEYS,
    list(wanted.map(({ lock }) => lock)),
    list(wanted.map(({ isCovered }) => isCovered)),
  ];
}

export function unlockKeys(locks: string[]): Statement {
  return [UNLOCK_KEYS, list(locks)];
}

/** After an error, only Postgres knows which locks the interrupted statement has taken. */
export function unlockAllBut(locks: string[]): Statement {
  return [
    `SELECT count(CASE mode WHEN 'ShareLock' THEN pg_advisory_unlock_shared(${LOCK_ID})
       ELSE pg_advisory_unlock(${LOCK_ID}) END)::text
     FROM pg_locks WHERE ${ADVISORY} AND pid = pg_backend_pid() AND ${LOCK_ID} <> ALL($1::bigint[])`,
    list(locks),
  ];
}

/** A `COMMIT` that fails ends the lock connection's chain, and a pooler would keep its locks. */
export const CHECK_DEFERRED: Statement = ['SET CONSTRAINTS ALL IMMEDIATE'];

export const HELD_LOCKS: Statement = [
  `SELECT DISTINCT ${LOCK_ID}::text FROM pg_locks WHERE ${ADVISORY}
     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`,
];

function list(values: (string | boolean)[]): string {
  return `{${values.join()}}`;
}
