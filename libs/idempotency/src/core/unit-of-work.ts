import type { IsolationLevel } from './store.js';

export interface Terms {
  timeoutMs: number;
  isolationLevel?: IsolationLevel;
  /** The work may become a part of the execution that is making this call. */
  mayJoin: boolean;
}

/**
 * What one execution writes, where the store can undo it. The claim that was requested with these
 * effects decides their fate.
 */
export interface UnitOfWork {
  /** They are a part of another execution's effects, and share their fate. */
  readonly isNested: boolean;
  /** Nothing more can be committed, for a reason that can pass. */
  readonly isLost: boolean;
  /** Runs the handler once. If it throws, its writes are undone. */
  attempt<T>(work: () => Promise<T>): Promise<T>;
  /** The answer is complete, so what starts from now on is no part of it. */
  close(): void;
  /** Waits for work that is under way. Rejects if the effects cannot be kept. */
  prepare(): Promise<void>;
  /** The execution has failed: undoes its writes now, and keeps those that follow. */
  undo(): void;
  /** No claim was won: undoes whatever has been written. */
  discard(): void;
  /** Whether the work failed through no fault of the request, as in a deadlock. */
  isTransient(error: unknown): boolean;
  /** Tells the fate of what the calling code writes, once that is known. */
  onEnd(callback: (committed: boolean) => void): void;
  /** Runs `work` so that its writes survive a rollback. */
  outside<T>(work: () => T | Promise<T>): Promise<T>;
}
