import type { IsolationLevel } from '../../core/store.js';
import type { Setting } from '../../core/unit-of-work.js';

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
