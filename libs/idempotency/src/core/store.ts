export const ISOLATION_LEVELS = [
  'READ UNCOMMITTED',
  'READ COMMITTED',
  'REPEATABLE READ',
  'SERIALIZABLE',
] as const;

export type IsolationLevel = (typeof ISOLATION_LEVELS)[number];

/** Each part is well-formed text of any content except NUL. */
export interface RecordId {
  clientId: string;
  key: string;
}

export type AnswerHeaders = Record<string, string | string[]>;

export interface Answer {
  status: number;
  headers: AnswerHeaders;
  body: Buffer;
}

export interface NewRecord {
  fingerprint: Buffer;
  answer: Answer;
}

export interface StoredRecord extends NewRecord {
  createdAt: Date;
  expiresAt: Date;
}

export type KeyState =
  | { state: 'finished'; record: NewRecord }
  | { state: 'in_flight' }
  /** The owner vanished, and the store cannot undo what it may have done. */
  | { state: 'unknown' };

export type ClaimResult = KeyState | { state: 'claimed'; claim: Claim };

export type FoundKey =
  Exclude<KeyState, { state: 'finished' }> | { state: 'finished'; record: StoredRecord };

export interface ClaimRequest {
  /** Absent for a request without a key: it runs, and nothing is stored. */
  id: RecordId | undefined;
  /** How long the record lives, from its commit. */
  ttlMs: number;
  /** How long the claim will be held at most. */
  timeoutMs: number;
  /** `claim()` must settle within this time. */
  patienceMs: number;
  isolationLevel?: IsolationLevel;
  /** The claim may become part of the one whose work is making this call. */
  mayJoin?: boolean;
  /** Whether the claim's work is still running; it can outlive the claim. */
  isWorking?: () => boolean;
}

/**
 * The exclusive right to run one key's work. It ends with one call of `commit`, `commitFailure`,
 * `release` or `abandon`; only `abandon` may follow another, when that one hangs.
 */
export interface Claim {
  /** Keeps the work's effects and stores the record. Rejects unless both are certain. */
  commit(record: NewRecord): Promise<void>;
  /** Undoes the effects, if the store can, and stores the record. */
  commitFailure(record: NewRecord): Promise<void>;
  /** The work has stopped and may run again: undoes the effects and frees the key. Never rejects. */
  release(): Promise<void>;
  /** The work may still be running: frees the key only if it can undo the effects. Never rejects. */
  abandon(): Promise<void>;

  // The rest is for stores whose claim is a transaction.

  /** What the store looks for in the async context while the work runs. */
  readonly scope?: object;
  /** Called before `commit`. Rejects if the effects cannot be kept, and leaves the claim open. */
  prepare?(): Promise<void>;
  /** The work has failed: undoes its effects now and keeps the key. `commit` cannot follow. */
  undo?(): void;
  /** Whether the work failed through no fault of the request, as in a deadlock. */
  isTransient?(error: unknown): boolean;
  /** Takes over scheduling, so that the callback shares the fate of an inner transaction. */
  afterCommit?(callback: () => void): void;
}

/** Where keys live. `storeContract` in the `/testing` entry point checks an implementation. */
export interface IdempotencyStore {
  /** Called at start-up, before any other method. Rejects if the store cannot keep its promise. */
  open?(): Promise<void>;
  /** Claims the key, or says what is there. It never waits for another owner. */
  claim(request: ClaimRequest): Promise<ClaimResult>;
  find(id: RecordId): Promise<FoundKey | undefined>;
  /** Removes a finished or unknown key, never a live claim. Resolves to whether it did. */
  forget(id: RecordId): Promise<boolean>;
  /** Removes a client's keys in bounded batches, except live claims, and counts them. */
  forgetClient?(clientId: string): Promise<number>;
  /** Removes expired records and counts them. Omitted by stores that expire keys themselves. */
  prune?(stop: AbortSignal): Promise<number>;
  outsideTransaction?<T>(work: () => T | Promise<T>, timeoutMs: number): Promise<T>;
  /** Called at shutdown, after the last claim has ended. */
  close?(): Promise<void>;
}
