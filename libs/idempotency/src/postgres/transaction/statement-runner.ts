import { messageOf, unavailable } from '../../core/exception.js';
import { isTransient, READ_ONLY, sqlState } from '../errors.js';
import { type CommitState, inFailedTransaction, overlap } from './commit-state.js';
import { Frame } from './frame.js';
import type { AppStatement, TransactionHooks } from './hooks.js';
import type { LazyTransaction } from './lazy-transaction.js';
import { Savepoints } from './savepoints.js';

/**
 * Runs the app's statements so that one which fails undoes only what it would have on the pool.
 * Each method is called in the transaction's queue.
 */
export class StatementRunner {
  readonly savepoints: Savepoints;
  private writeCount = 0;
  private lastWasFault = false;
  private askedForReadOnly = false;

  constructor(
    private readonly transaction: LazyTransaction,
    private readonly state: CommitState,
    private readonly hooks: TransactionHooks,
  ) {
    this.savepoints = new Savepoints(transaction);
  }

  /** Counts the statements that may have written or locked. */
  get writes(): number {
    return this.writeCount;
  }

  /** The app's latest statement failed for a reason that can pass. */
  get endsInFault(): boolean {
    return this.lastWasFault;
  }

  isFault(error: unknown): boolean {
    return isTransient(error) || (sqlState(error) === READ_ONLY && !this.askedForReadOnly);
  }

  /** Runs a read without beginning the transaction. Resolves to nothing if it needs one after all. */
  async readAlone(statement: AppStatement): Promise<unknown> {
    try {
      const { result } = await this.transaction.readAlone([], statement);
      this.lastWasFault = false;
      return result;
    } catch (error) {
      if (sqlState(error) === READ_ONLY) return void (statement.kind = 'write');
      this.lastWasFault = this.isFault(error);
      throw error;
    }
  }

  /** `home` is the frame where the caller belongs, and `top` the one in which this runs. */
  async run(home: Frame, top: Frame, statement: AppStatement): Promise<unknown> {
    const { savepoints, state } = this;
    const { kind, own, sql, sender } = statement;
    const passed = this.admit(home, top, statement);
    // In a transaction of the sender's, Postgres's own rule holds: an error aborts that transaction.
    // It must not take along a savepoint of the app's, or another's transaction that a read has passed.
    const isGuarded = kind !== 'savepoint' && (!own || own.hasSavepoints || passed.length > 0);
    const guard = isGuarded ? new Frame('statement', top) : undefined;
    savepoints.enter(guard ?? top, kind === 'read' || kind === 'setting' || !!own);
    if (kind === 'savepoint') {
      savepoints.enclose(top);
      if (/\bREAD\s+ONLY\b/i.test(sql)) this.askedForReadOnly = true;
      else (own ?? top).hasSavepoints = true;
    }
    try {
      const send = (): Promise<unknown> => this.transaction.run(statement);
      const result = await this.hooks.aroundStatement(statement, top, passed, send);
      this.lastWasFault = false;
      if (kind === 'call') {
        await savepoints.noteCall();
        top.noteWrite(++this.writeCount, sender);
      } else if (kind === 'write') this.noteWrite(top, sender);
      else if (kind === 'lock') this.noteWrite(top, undefined);
      if (guard) savepoints.release(guard);
      return result;
    } catch (error) {
      this.lastWasFault = this.isFault(error);
      if (sqlState(error)) {
        if (own) state.abort(own);
        else if (!guard) state.fail(top, error as Error);
        await this.undo(guard ?? own ?? top, error);
      } else if (guard) savepoints.release(guard);
      throw error;
    }
  }

  noteWrite(top: Frame, writer: object | undefined): void {
    this.savepoints.noteWrite();
    top.noteWrite(++this.writeCount, writer);
  }

  /** Never rejects. */
  async undo(frame: Frame, cause: unknown): Promise<void> {
    try {
      const reached = await this.savepoints.undo(frame);
      if (reached === frame) return;
      const failure = tooManySavepoints(cause);
      this.state.fail(reached, failure);
      // Code that catches the failure of that inner transaction would take it for one of its own.
      if (reached.owner) this.state.markRollbackOnly(failure);
    } catch (error) {
      this.transaction.lose(unavailable('A rollback failed', error));
    }
  }

  /** Returns the inner transactions that the statement runs in without being a part of them. */
  private admit(home: Frame, top: Frame, { kind, own, sql }: AppStatement): Frame[] {
    const goesBack = kind === 'savepoint' && own?.hasSavepoints && /^\s*ROLLBACK\b/i.test(sql);
    if (goesBack) this.state.recover(own);
    if (this.state.isAborted(own)) throw inFailedTransaction();
    const failure = this.state.failureIn(top);
    if (failure) throw failure;
    const passed = top
      .downTo(home)
      .filter((frame) => frame.kind !== 'attempt' && (!own || frame.owner !== own.owner));
    if (own && kind !== 'read' && passed.length > 0) {
      throw this.state.refuse(overlap('two hand-made ones ran side by side'));
    }
    return passed;
  }
}

function tooManySavepoints(cause: unknown): Error {
  return new Error(
    `A failure could not be undone by itself, because the request had used up its savepoints: ` +
      `${messageOf(cause)}. To catch it and go on, give that work a transaction() of its own.`,
    { cause },
  );
}
