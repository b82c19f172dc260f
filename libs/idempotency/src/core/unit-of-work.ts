import { IdempotencyException } from './exception.js';

export const ISOLATION_LEVELS = [
  'READ UNCOMMITTED',
  'READ COMMITTED',
  'REPEATABLE READ',
  'SERIALIZABLE',
] as const;

export type IsolationLevel = (typeof ISOLATION_LEVELS)[number];

/** A setting of the database, such as a tenant's `search_path`. */
export type Setting = [name: string, value: string];

/** `isByStep` is true where a step has committed the writes, whatever becomes of its request. */
export type EndListener = (committed: boolean, isByStep?: boolean) => void;

export interface Terms {
  timeoutMs: number;
  isolationLevel?: IsolationLevel;
  /** The work may become a part of the execution that is making this call. */
  mayJoin: boolean;
  /** What `settings()` gave for earlier work, which this one continues. */
  settings?: readonly Setting[];
}

/**
 * What one execution writes, where the store can undo it. The claim that was requested with it
 * decides its fate.
 */
export interface UnitOfWork {
  /** It is a part of another execution's unit of work, and shares its fate. */
  readonly isNested: boolean;
  /** False after a lost connection or a safety net's refusal, when no failure may be stored. */
  readonly isFailureFinal: boolean;
  /** True if the calling code belongs to a try that has failed, or if that cannot be ruled out. */
  mayCallerHaveFailed?(hasThrown: boolean, isInScope: boolean): boolean;
  /** What the work has set for all its transactions. */
  settings(): readonly Setting[];
  /** Runs the handler once. If it throws before `close`, its writes are undone. */
  attempt<T>(work: () => Promise<T>): Promise<T>;
  /**
   * The answer is complete, so what starts from now on is no part of it. A success is refused if the
   * inner transaction that has sent it is rolled back before the commit.
   */
  close(isSuccess: boolean): void;
  /** Waits for work that is under way. Rejects if the writes cannot be kept. */
  prepare(): Promise<void>;
  /** The execution has failed: undoes its writes now, and keeps those that follow. */
  undo(): void;
  /** No claim was won: undoes whatever has been written. */
  discard(): void;
  /** Whether the work failed through no fault of the request, as in a deadlock. */
  isTransient(error: unknown): boolean;
  /** Tells the fate of what the calling code writes, once that is known. */
  onEnd(callback: EndListener): void;
  /** Runs `work` so that its writes survive a rollback. */
  outside<T>(work: () => T | Promise<T>): Promise<T>;
}

export function successWasUndone(): IdempotencyException {
  const reason =
    'A success came from work that was rolled back, or from a callback that has lost its async ' +
    'context after such work. Bind such a callback with AsyncResource.bind().';
  return new IdempotencyException('idempotency_unavailable', reason);
}
