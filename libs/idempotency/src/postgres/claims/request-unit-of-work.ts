import { setImmediate as nextTurn } from 'node:timers/promises';
import { Activity } from '../../core/async.js';
import type { UnitOfWork } from '../../core/unit-of-work.js';
import { logger } from '../../core/log.js';
import { enterScope } from '../../core/scope.js';
import { refusalOf } from '../errors.js';
import type { Frame } from '../transaction/frame.js';
import { runOutside } from '../transaction/outside.js';
import type { Statement } from '../connection/pipeline.js';
import { TransactionContext, type Placed } from '../transaction/transaction-context.js';
import { rolledBack } from '../transaction/stragglers.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';

/** What a request, a message or an outermost `run()` writes: a workspace, from its root. */
export class RequestUnitOfWork implements UnitOfWork, Placed {
  readonly isNested = false;
  readonly place: TransactionContext;
  /** The attempts whose handler has not ended. */
  readonly attempts = new Activity();
  private running?: Frame;
  /** The count of writes when the latest attempt threw. */
  private threwAt = Infinity;
  private threwOnFault = false;
  /** After `undo`: whether writes from before the failure are still there, under later ones. */
  private failure?: 'undone' | 'mixed';
  private closedIn?: Frame;

  constructor(readonly workspace: RequestTransaction) {
    this.place = new TransactionContext(workspace, workspace.stack.root);
  }

  get isLost(): boolean {
    const { transaction, stack } = this.workspace;
    return !stack.isOver && !!transaction.lost;
  }

  async attempt<T>(work: () => Promise<T>): Promise<T> {
    const { workspace } = this;
    const { stack, statements } = workspace;
    if (this.running) void workspace.undo(this.running);
    const opening = stack.inTurn(this.caller(), () => stack.push('attempt'));
    const frame = opening instanceof Promise ? await opening : opening;
    if (!frame) throw rolledBack("The request's transaction");
    [this.running, this.threwAt, this.threwOnFault] = [frame, Infinity, false];
    stack.runningAttempts++;
    this.attempts.begin();
    try {
      // The handler's end may follow from a statement that ran in another request's transaction.
      return await enterScope(new TransactionContext(workspace, frame), work).finally(() =>
        workspace.waitForWaker(true),
      );
    } catch (error) {
      if (this.running === frame)
        [this.threwAt, this.threwOnFault] = [statements.writes, statements.endsInFault];
      void workspace.undo(frame);
      throw error;
    } finally {
      if (this.running === frame) this.running = undefined;
      stack.runningAttempts--;
      this.attempts.end();
    }
  }

  close(): void {
    const { stack } = this.workspace;
    this.closedIn = this.caller();
    if (stack.state === 'open' && !stack.unsettled(this.closedIn)) stack.state = 'ending';
  }

  prepare(): Promise<void> {
    return this.workspace.prepare(this.closedIn ?? this.workspace.stack.root, true);
  }

  undo(): void {
    const { workspace } = this;
    const { stack, statements } = workspace;
    if (this.failure) return;
    this.failure = 'undone';
    if (this.threwAt < Infinity && !statements.defect) {
      // The handler's writes are undone already, and what follows them is an interceptor's.
      if (stack.above().every(({ firstWrite }) => firstWrite > this.threwAt)) return;
      const hasLaterWork = statements.writes > this.threwAt || stack.top !== stack.root;
      if (hasLaterWork) return void (this.failure = 'mixed');
    }
    this.undoAll();
  }

  discard(): void {
    const { workspace } = this;
    // Only an upload's interceptors can have written before the claim.
    if (workspace.transaction.isConnected || workspace.transaction.isBusy) this.undoAll();
    workspace.stack.end('ended');
    void workspace.transaction.drained().then(() => workspace.end('ended'));
  }

  isTransient(error: unknown): boolean {
    const { statements } = this.workspace;
    if (this.isLost || statements.isFault(error)) return true;
    // With no error, the handler has answered a 5xx by itself.
    return error === undefined ? statements.endsInFault : this.threwOnFault;
  }

  onEnd(callback: (committed: boolean) => void): void {
    this.workspace.onEnd(this.caller(), callback);
  }

  outside<T>(work: () => T | Promise<T>): Promise<T> {
    return runOutside(this.workspace.shared, work);
  }

  /** The last commit. After a failure it keeps only what interceptors have written since. */
  async finish(statements: Statement[], isSmall: boolean): Promise<void> {
    const { workspace } = this;
    try {
      if (this.failure) await this.prepareLateWrites(statements.length > 0);
      if (workspace.stack.isOver) throw rolledBack("The request's transaction");
      await workspace.commit(statements, isSmall);
    } catch (error) {
      await workspace.end('aborted');
      throw refusalOf('The commit is not certain', error);
    }
    void workspace.end('ended');
  }

  private async prepareLateWrites(isStored: boolean): Promise<void> {
    const { workspace } = this;
    // An interceptor's unawaited save() has yet to begin.
    await nextTurn();
    const isKept = await workspace.prepare(workspace.stack.root, true).then(
      () => true,
      () => false,
    );
    if (isKept && (isStored || this.failure !== 'mixed')) return;
    if (workspace.statements.writes > this.threwAt) {
      logger.warn(
        'What an interceptor wrote after a failure was rolled back, since it could not be parted ' +
          'from earlier writes. Make it in outsideTransaction().',
      );
    }
    this.undoAll();
  }

  private undoAll(): void {
    const { workspace } = this;
    void workspace.undo(workspace.stack.root);
    workspace.statements.defect = undefined;
  }

  private caller(): Frame {
    return TransactionContext.frameIn(this.workspace) ?? this.place.frame;
  }
}
