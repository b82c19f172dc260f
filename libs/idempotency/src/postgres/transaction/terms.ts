import type { IsolationLevel } from '../../core/store.js';
import type { Setting } from '../../core/unit-of-work.js';
import type { Connection } from '../connection/connection.js';
import type { Statement } from '../connection/pipeline.js';
import { tighten } from '../connection/settings.js';

/** How a transaction is to begin, and how long it may last. */
export interface TransactionTerms {
  /** `outside` is for `outsideTransaction()`, and `late` for what a failed handler has left behind. */
  purpose: 'request' | 'outside' | 'late';
  isolationLevel: IsolationLevel;
  timeoutMs: number;
  /** Its request holds another connection. */
  isSecond: boolean;
  /** The settings that it begins with. */
  settings: readonly Setting[];
}

/** Postgres sees no deadlock when a request waits for a statement that waits for that request. */
export const OUTSIDE_LOCK_TIMEOUT_MS = 2_000;

const LIMIT_LOCK_WAITS: Statement = [
  `SELECT ${tighten('lock_timeout', `${OUTSIDE_LOCK_TIMEOUT_MS}`)}`,
];

/** Whether each statement sees what others have committed, and not the transaction's first snapshot. */
export function seesNewCommits({ isolationLevel }: TransactionTerms): boolean {
  return isolationLevel.startsWith('READ');
}

/** Uses up the empty transaction that the connection may have come with. */
export function beginOn(connection: Connection, { isolationLevel }: TransactionTerms): Statement {
  const verb = connection.hasBegun ? 'SET TRANSACTION' : 'BEGIN';
  connection.hasBegun = connection.isLoan;
  return [`${verb} ISOLATION LEVEL ${isolationLevel}`];
}

export function settingStatements(
  { purpose }: TransactionTerms,
  settings: readonly Setting[],
): Statement[] {
  const all = settings.map((pair): Statement => ['SELECT set_config($1, $2, true)', ...pair]);
  return purpose === 'outside' ? [...all, LIMIT_LOCK_WAITS] : all;
}
