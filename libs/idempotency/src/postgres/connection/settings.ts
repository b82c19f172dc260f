import { prepared } from './prepared.js';

/** A setting in milliseconds, where 0 means none. */
export function millisecondsOf(setting: string): string {
  return `(extract(epoch FROM current_setting('${setting}')::interval) * 1000)::int`;
}

/** Sets a timeout for this transaction, unless the app's own is shorter. */
export function tighten(setting: string, ms: string): string {
  return `set_config('${setting}', least(nullif(${millisecondsOf(setting)}, 0), ${ms})::text, true)`;
}

export const CHECK_CLIENT = tighten('client_connection_check_interval', '1000');

/**
 * Makes Postgres end a transaction after `$1` ms if the app is frozen or cut off, and soon if it is
 * killed. Given a key's lock and a token, it also takes that lock, and fails unless the session that
 * claimed the key still lives.
 */
export function secureSql(checksClient: boolean): string {
  const inMidStatement = checksClient ? CHECK_CLIENT : tighten('statement_timeout', '$1::int');
  return prepared(`SELECT ${tighten('idle_in_transaction_session_timeout', '$1::int')}, ${inMidStatement},
    (1 / CASE WHEN $2 = '' THEN 1 WHEN pg_try_advisory_xact_lock_shared($2::bigint)
      THEN (NOT pg_try_advisory_xact_lock_shared($3::text::bigint))::int ELSE 0 END)::text`);
}
