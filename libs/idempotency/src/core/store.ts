import type { Terms, UnitOfWork } from './unit-of-work.js';

export { ISOLATION_LEVELS, type IsolationLevel } from './unit-of-work.js';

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
  /** A settled body as a stored result, if JSON would change it. Only a note holds this. */
  result?: string;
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
  | { state: 'finished'; record: StoredRecord }
  | { state: 'unknown' }
  /** `unfinished`: it has begun steps, and nobody is running it. */
  | { state: 'in_flight' | 'unfinished'; operation?: StoredOperation };

/**
 * No answer is stored with this status. A record that has it holds the outcome of a resumed method,
 * so a store with steps does not replay it, and lets its key be claimed.
 */
export const RESUMED_STATUS = 503;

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
  /** The `@Resumable()` method that it began in. Stored with the start of the first step. */
  call?: { name: string; note: Buffer };
}

export interface StoredOperation extends Operation {
  id: RecordId;
  expiresAt: Date;
  /** By the store's clock. */
  isExpired: boolean;
  steps: StoredStep[];
}

/** A claim's record of its steps. The claim's commit removes it; every other ending leaves it. */
export interface StepLog {
  /** What earlier attempts have begun. */
  readonly begun?: StoredOperation;
  /** The record with `RESUMED_STATUS` that the claim's commit replaces. */
  readonly resumed?: NewRecord;
  /** Rejects unless a step may begin here, and leaves nothing held. */
  prepare?(): Promise<void>;
  /** Runs a step so that a throw undoes its effects. `finish` is the last thing that `work` awaits. */
  run?<T>(work: () => Promise<T>): Promise<T>;
  /** `refusal` is what a release without steps is to answer for the unfinished operation. */
  start(operation: Operation, position: number, name: string, refusal: NewRecord): Promise<void>;
  /** Keeps the step's effects and stores its result. Rejects unless both are certain. */
  finish(operation: Operation, position: number, result: Buffer): Promise<void>;
  /**
   * Ends the unit of work as a commit would, but keeps the key and goes on in `next`. It finishes
   * `step`, which it also starts if need be.
   */
  turn(step: TurningStep | undefined, keepsWrites: boolean, next?: UnitOfWork): Promise<void>;
}

export interface TurningStep {
  operation: Operation;
  position: number;
  result: Buffer;
}

export interface DueQuery {
  /** Of `@Resumable()` methods. */
  names: string[];
  idleMs: number;
  limit: number;
}

/** Each try to resume an operation puts off the next by half its age, and by this much at most. */
export const MAX_BACK_OFF_MS = 3_600_000;

/** Operations are ordered by the millisecond in which they began, then by client, then by key. */
export interface UnfinishedPage {
  olderThanMs: number;
  limit: number;
  clientId?: string;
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
  /** Waits for a lock that lasts until the next commit. Absent where the store has none. */
  lock?(name: string): Promise<void>;
  /** Absent where the store keeps no steps. */
  readonly steps?: StepLog;
}

/** Where keys live. `storeContract` in the `/testing` entry point checks an implementation. */
export interface IdempotencyStore {
  /** Called at start-up, before any other method. Rejects if the store cannot keep its promise. */
  open?(): Promise<void>;
  /** For a store that can undo the work's writes. Called before `claim`, and holds nothing. */
  begin?(terms: Terms): UnitOfWork;
  /** If its claims travel in batches: for how many turns of the event loop requests are gathered. */
  readonly batchTurns?: number;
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
  /** Gives operations that have been idle, and puts off their next turn. An expired one has no next. */
  takeDue?(query: DueQuery): Promise<RecordId[]>;
  /** Called at shutdown, after the last claim has ended. */
  close?(): Promise<void>;
}
