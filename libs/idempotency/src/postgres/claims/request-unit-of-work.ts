import { setImmediate as nextTurn } from 'node:timers/promises';
import { misuse } from '../../core/exception.js';
import { logger } from '../../core/log.js';
import { enterScope, nearestScope } from '../../core/scope.js';
import {
  type EndListener,
  type Setting,
  successWasUndone,
  type UnitOfWork,
} from '../../core/unit-of-work.js';
import type { Statement } from '../connection/pipeline.js';
import { refusalOf } from '../errors.js';
import { rolledBack } from '../transaction/commit-state.js';
import type { Frame } from '../transaction/frame.js';
import { runOutside } from '../transaction/outside.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';
import { TransactionContext } from '../transaction/transaction-context.js';

/** What a request, a message or an outermost `run()` writes: a whole transaction. */
export class RequestUnitOfWork implements UnitOfWork {
  readonly isNested = false;
  /** Where the request's code belongs outside its handler, as in an interceptor. */
  readonly context: TransactionContext;
  private running?: Frame;
  /** The count of writes when the latest attempt threw. */
  private threwAt = Infinity;
  private threwOnFault = false;
  /** After `undo`: `in part` if writes from before the failure are still there, under later ones. */
  private undone?: 'wholly' | 'in part';
  private hasUndoneAttempt = false;
  /** Set once the answer is complete. The commit waits for the frames above it. */
  private closedIn?: Frame;
  /** The run() inside which the answer was sent. It writes its record as it ends. */
  private answeringRun?: Frame;

  constructor(readonly transaction: RequestTransaction) {
    this.context = new TransactionContext(transaction, transaction.stack.root);
  }

  get isFailureFinal(): boolean {
    return this.transaction.state.isFailureFinal;
  }

  mayCallerHaveFailed(hasThrown: boolean, isInScope: boolean): boolean {
    // The error of a try that has thrown may not have reached `attempt` yet.
    if (!hasThrown && !this.hasUndoneAttempt) return false;
    // Not the caller's own context, which in `outsideTransaction()` is another transaction's.
    const frames = nearestScope((scope) =>
      scope instanceof TransactionContext && scope.transaction === this.transaction
        ? scope.frame
        : undefined,
    )?.downTo();
    if (!frames) return !isInScope;
    return frames.some(
      ({ kind, state }) => kind === 'attempt' && (hasThrown || state === 'undone'),
    );
  }

  settings(): readonly Setting[] {
    return this.transaction.lazy.settings();
  }

  async attempt<T>(work: () => Promise<T>): Promise<T> {
    const { transaction } = this;
    const { stack, statements, hooks } = transaction;
    if (this.running) this.undoAttempt(this.running);
    const opening = stack.inTurn(this.caller(), () => stack.push('attempt'));
    const frame = opening instanceof Promise ? await opening : opening;
    if (!frame) throw rolledBack();
    [this.running, this.threwAt, this.threwOnFault] = [frame, Infinity, false];
    stack.attempts.begin();
    hooks.onHandlerStart();
    try {
      const result = await enterScope(new TransactionContext(transaction, frame), work);
      const checking = this.running === frame && hooks.onHandlerEnd();
      if (checking) await checking;
      return result;
    } catch (error) {
      // The answer is complete, and may be a success that names these writes.
      if (this.closedIn) throw error;
      this.undoAttempt(frame);
      if (this.running !== frame) throw error;
      [this.threwAt, this.threwOnFault] = [statements.writes, statements.endsInFault];
      await hooks.onHandlerEnd();
      throw error;
    } finally {
      if (this.running === frame) this.running = undefined;
      stack.attempts.end();
    }
  }

  close(isSuccess: boolean): void {
    const { stack, state } = this.transaction;
    const caller = this.caller();
    this.answeringRun = caller.downTo().findLast(({ kind }) => kind === 'run');
    this.closedIn = this.answeringRun?.parent ?? caller;
    if (isSuccess) {
      stack.onEnd(caller, (isKept) => {
        if (!isKept && !this.undone) state.refuse(successWasUndone());
      });
    }
    if (!stack.unsettled(this.closedIn)) stack.close();
  }

  prepare(): Promise<void> {
    const { transaction, answeringRun } = this;
    const prepare = (): Promise<void> =>
      transaction.prepare(this.closedIn ?? transaction.stack.root, 'request');
    if (!answeringRun) return prepare();
    // It may be waiting for its answer to leave.
    return transaction.stack.closesInTime(answeringRun).then((hasClosed) => {
      if (hasClosed) return prepare();
      const reason = 'The answer was sent inside a run() that did not end. Send it after run().';
      throw transaction.state.refuse(misuse(reason));
    });
  }

  undo(): void {
    const { stack, statements, state } = this.transaction;
    if (this.undone) return;
    this.undone = 'wholly';
    if (this.threwAt < Infinity && !state.isRollbackOnly) {
      // The handler's writes are undone already, and what follows them is an interceptor's.
      if (stack.above().every(({ firstWrite }) => firstWrite > this.threwAt)) return;
      const hasLaterWork = statements.writes > this.threwAt || stack.top !== stack.root;
      if (hasLaterWork) return void (this.undone = 'in part');
    }
    this.undoAll();
  }

  discard(): void {
    const { transaction } = this;
    const { lazy } = transaction;
    // Only an upload's interceptors can have written before the claim.
    if (!lazy.isConnected && !lazy.isBusy) return void transaction.end('committed');
    this.undoAll();
    transaction.stack.end('committed');
    void lazy.drained().then(() => transaction.end('committed'));
  }

  isTransient(error: unknown): boolean {
    const { statements, state } = this.transaction;
    if (state.lostBecause || statements.isFault(error)) return true;
    // With no error, the handler has answered a 5xx by itself.
    return error === undefined ? statements.endsInFault : this.threwOnFault;
  }

  onEnd(callback: EndListener): void {
    this.context.onCallersEnd(callback);
  }

  outside<T>(work: () => T | Promise<T>): Promise<T> {
    return runOutside(this.transaction.store, work);
  }

  /** The last commit. After a failure it keeps only what interceptors have written since. */
  async finish(statements: Statement[], isSmall: boolean): Promise<void> {
    const { transaction } = this;
    const { stack } = transaction;
    try {
      if (this.undone) await this.prepareInterceptorsWrites(statements.length > 0);
      const isRefused = !this.undone && transaction.state.isRollbackOnly;
      if (stack.isOver || isRefused) throw rolledBack();
      // From the innermost outward, so that all reach the root.
      for (const frame of stack.above(stack.root)) frame.passListenersTo(frame.parent!);
      await transaction.commit(statements, isSmall);
    } catch (error) {
      await transaction.end('rolled back');
      throw refusalOf('The commit is not certain', error);
    }
    void transaction.end('committed');
  }

  private async prepareInterceptorsWrites(isStored: boolean): Promise<void> {
    const { transaction } = this;
    // An interceptor's unawaited save() has yet to begin.
    await nextTurn();
    const isKept = await transaction.prepare(transaction.stack.root, 'request').then(
      () => true,
      () => false,
    );
    if (isKept && (isStored || this.undone === 'wholly')) return;
    if (transaction.statements.writes > this.threwAt) {
      logger.warn(
        'What an interceptor wrote after a failure was rolled back, since it could not be parted ' +
          'from earlier writes. Make it in outsideTransaction().',
      );
    }
    this.undoAll();
  }

  private undoAttempt(frame: Frame): void {
    this.hasUndoneAttempt = true;
    void this.transaction.undo(frame);
  }

  private undoAll(): void {
    const { transaction } = this;
    void transaction.undo(transaction.stack.root);
    transaction.state.reset();
  }

  private caller(): Frame {
    return TransactionContext.frameIn(this.transaction) ?? this.context.frame;
  }
}
