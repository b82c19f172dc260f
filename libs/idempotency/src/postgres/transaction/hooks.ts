import type { Setting } from '../../core/unit-of-work.js';
import type { AppQuery, Reply, Statement } from '../connection/pipeline.js';
import type { Frame } from './frame.js';

export type SqlKind =
  | 'read'
  | 'setting'
  | 'lock'
  | 'write'
  /** A query that calls a volatile function, which may or may not write. */
  | 'call'
  /** Whatever a savepoint of ours around it would defeat. */
  | 'savepoint'
  /** It would begin or end a transaction. */
  | 'control';

export interface AppStatement extends AppQuery {
  sql: string;
  /** The session that sends it, and the inner transaction which that session has open. */
  sender: object;
  own?: Frame;
  /** A write, unless the hooks know better. */
  kind: SqlKind;
  /** A read of tables alone, which leaves nothing behind on its connection. */
  isPlainRead: boolean;
}

/** Something to wait for, or nothing, which spares the usual request a promise. */
export type Wait = Promise<void> | undefined;

/**
 * Where the safety nets watch one transaction. With hooks that do nothing, a handler is still one
 * transaction, in which every statement counts as a write.
 */
export interface TransactionHooks {
  /** The app has just issued it, or has called `run()`, which sends statements of ours. */
  onStatement(statement?: AppStatement): void;
  /** It has its turn, and may have no connection yet. */
  beforeStatement(statement: AppStatement, top: Frame): Wait;
  /** `passed` are the inner transactions that it runs in without being a part of them. */
  aroundStatement<T>(
    statement: AppStatement,
    top: Frame,
    passed: Frame[],
    send: () => Promise<T>,
  ): Promise<T>;
  /** The app is about to hear from Postgres. */
  onAnswer(isWrite: boolean): void;
  aroundRollback(frames: Frame[], rollBack: () => Promise<void>): Promise<void>;
  onHandlerStart(): void;
  onHandlerEnd(): Wait;
  beforeCommit(): Wait;
  onTransactionEnd(): void;
  /** Present once a statement may have made a setting, a temporary table or the like. */
  readonly session?: SessionHooks;
}

export interface SessionHooks {
  /** What each of the request's transactions must begin with, for the code of `caller`. */
  settings(caller?: Frame): Setting[];
  /** Whether the inner transaction has state that must end with it. */
  has(frame: Frame): boolean;
  /** Ends that state. Like `COMMIT`, it throws if a deferred constraint is violated. */
  end(frame: Frame): Promise<void>;
  /** The connection may hold something that the next request must not inherit. */
  readonly mayHaveChanged: boolean;
  /** Asks Postgres whether it does, between transactions. */
  hasChanged(ask: (statement: Statement) => Promise<Reply[]>): Promise<boolean>;
}
