import type { UnitOfWork, Terms } from './unit-of-work.js';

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
  /** A store may add this to a record that it returns. A 422's log line then gives it. */
  createdAt?: Date;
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
  | Exclude<KeyState, { state: 'finished' }>
  | { state: 'finished'; record: StoredRecord }
  /** It has begun steps, and nobody is running it. */
  | { state: 'unfinished' };

export interface StoredStep {
  name: string;
  startedAt: Date;
  finishedAt?: Date;
  result?: Buffer;
}

/** What the steps of one use of a key have in common. */
export interface Operation {
  /** Random, so that an expired key's next use sends other keys downstream. */
  operationId: string;
  route: string;
  fingerprint: Buffer;
}

export interface StoredOperation extends Operation {
  id: RecordId;
  expiresAt: Date;
  steps: StoredStep[];
}

/** A claim's record of its steps. The claim's commit removes it; every other ending leaves it. */
export interface StepLog {
  /** What earlier attempts have begun. */
  readonly begun?: StoredOperation;
  /** Rejects unless a step may begin here, and leaves nothing held. */
  prepare?(): Promise<void>;
  /** Runs a step so that a throw undoes its effects. `finish` is the last thing that `work` awaits. */
  run?<T>(work: () => Promise<T>): Promise<T>;
  /** `refusal` is what a release without steps is to answer for the unfinished operation. */
  start(operation: Operation, position: number, name: string, refusal: NewRecord): Promise<void>;
  /** Keeps the step's effects and stores its result. Rejects unless both are certain. */
  finish(operation: Operation, position: number, result: Buffer): Promise<void>;
}

/** Operations are ordered by the millisecond in which they began, then by client, then by key. */
export interface UnfinishedPage {
  olderThanMs: number;
  limit: number;
  after?: RecordId & { startedAt: Date };
}

export interface ClaimRequest {
  /** Absent for a request without a key: it runs, and nothing is stored. */
  id: RecordId | undefined;
  /** How long the record lives, from its commit. */
  ttlMs: number;
  /** How long the claim will be held at most. */
  timeoutMs: number;
  /** `claim()` must settle within this time. */
  patienceMs: number;
  /** What `begin()` returned for this work. */
  unitOfWork?: UnitOfWork;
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
  /** Set if the claim has ended but its key stays locked for running work. Resolves when it is free. */
  readonly lingering?: Promise<void>;
  /** Absent where the store keeps no steps. */
  readonly steps?: StepLog;
}

/** Where keys live. `storeContract` in the `/testing` entry point checks an implementation. */
export interface IdempotencyStore {
  /** Called at start-up, before any other method. Rejects if the store cannot keep its promise. */
  open?(): Promise<void>;
  /** For a store that can undo the work's writes. Called before `claim`, and holds nothing. */
  begin?(terms: Terms): UnitOfWork;
  /** Claims the key, or says what is there. It never waits for another owner. */
  claim(request: ClaimRequest): Promise<ClaimResult>;
  find(id: RecordId): Promise<FoundKey | undefined>;
  /** Removes a finished, unfinished or unknown key, never a live claim. Resolves to whether it did. */
  forget(id: RecordId): Promise<boolean>;
  /** Removes a client's keys in bounded batches, except live claims, and counts them. */
  forgetClient?(clientId: string): Promise<number>;
  /** Removes expired records and counts them. Omitted by stores that expire keys themselves. */
  prune?(stop: AbortSignal): Promise<number>;
  /** The operations that have begun steps and stored no answer, and are not running. Oldest first. */
  unfinished?(page: UnfinishedPage): Promise<StoredOperation[]>;
  /** Called at shutdown, after the last claim has ended. */
  close?(): Promise<void>;
}
