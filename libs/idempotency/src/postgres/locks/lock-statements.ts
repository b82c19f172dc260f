import type { Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';
import { tighten } from '../connection/settings.js';

export const MAX_BATCH = 100;

/** A lock connection that says nothing for this long is replaced. A live server gives up sooner. */
export const SILENCE_MS = 3_000;
const LOOKUP_TIMEOUT_MS = 2_000;

/** A batch of writes that meets a lock is given up, and each write then waits by itself. */
const BATCH_LOCK_TIMEOUT_MS = 100;

/** How long a session that we have ended may take to exit. One that is stuck must hold up no other key. */
const EXIT_TIMEOUT_MS = 1_000;

/** Postgres ends a frozen app's transaction this long after a live app would have. */
export const SERVER_TIMEOUT_MARGIN_MS = 1_000;

/** The id of an advisory lock in `pg_locks`. */
const LOCK_ID = '(classid::bigint << 32 | objid::bigint)';
const ADVISORY = `locktype = 'advisory' AND objsubid = 1 AND granted`;

// A running key is locked in shared mode, by the lock connection and by its own transaction, so it
// stays locked while either lives. Whoever wants to run it must first win the exclusive lock.

// The settings are for the lookup that follows. They keep its plan right for a table of any size,
// and make it fail where a row-level policy would hide a record.
const TRY_KEYS = prepared(`
  SELECT (pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool)::text,
    array_to_string(ARRAY(
      SELECT CASE WHEN is_covered THEN pg_try_advisory_lock_shared(id)
        WHEN NOT pg_try_advisory_lock(id) THEN false
        WHEN pg_advisory_lock_shared(id)::text = '' THEN pg_advisory_unlock(id) END::int
      FROM unnest($1::bigint[], $2::bool[]) AS wanted(id, is_covered)), ''),
    set_config('enable_seqscan', 'off', true), set_config('row_security', 'off', true),
    ${tighten('statement_timeout', `${LOOKUP_TIMEOUT_MS}`)}`);

const UNLOCK_KEYS = prepared(
  'SELECT count(pg_advisory_unlock_shared(id))::text FROM unnest($1::bigint[]) AS id',
);

const PROVE_KEYS = prepared(`
  SELECT ${tighten('lock_timeout', `${BATCH_LOCK_TIMEOUT_MS}`)},
    (1 / CASE WHEN $2 = '' THEN 1 WHEN bool_and(pg_try_advisory_xact_lock_shared(id))
      THEN (NOT pg_try_advisory_xact_lock_shared($2::text::bigint))::int ELSE 0 END)::text
  FROM unnest($1::bigint[]) AS id`);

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

/** Locks the keys for a transaction, and fails unless the session with that token still lives. */
export function proveKeys(locks: string[], token: string): Statement {
  return [PROVE_KEYS, list(locks), token];
}

/**
 * Waits for the session to let go, so that its keys can be locked again at once. Spares one that is
 * in mid-statement, which may be waiting for a standby.
 */
export function endSession(token: string): Statement {
  return [
    `SELECT CASE WHEN pg_terminate_backend(pid) AND ${tighten('lock_timeout', `${EXIT_TIMEOUT_MS}`)} <> ''
       THEN pg_advisory_xact_lock_shared($1)::text END
     FROM pg_locks JOIN pg_stat_activity USING (pid)
     WHERE ${ADVISORY} AND ${LOCK_ID} = $1 AND mode = 'ExclusiveLock' AND state LIKE 'idle in%'`,
    token,
  ];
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

/** Makes a deferred constraint fail before the `COMMIT`, where its failure would cost other keys. */
export const CHECK_DEFERRED: Statement = ['SET CONSTRAINTS ALL IMMEDIATE'];

export const HELD_LOCKS: Statement = [
  `SELECT DISTINCT ${LOCK_ID}::text FROM pg_locks WHERE ${ADVISORY}
     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`,
];

function list(values: (string | boolean)[]): string {
  return `{${values.join()}}`;
}
