import { setImmediate as nextTurn } from 'node:timers/promises';
import { misuse } from '../../core/exception.js';
import { enterScope } from '../../core/scope.js';
import type {
  NewRecord,
  Operation,
  RecordId,
  StepLog,
  StoredOperation,
  TurningStep,
} from '../../core/store.js';
import type { UnitOfWork } from '../../core/unit-of-work.js';
import type { KeyLock } from '../locks/claim-queue.js';
import type { RequestUnitOfWork } from './request-unit-of-work.js';
import { refusalOf } from '../errors.js';
import { Frame } from '../transaction/frame.js';
import { SMALL_BYTES } from '../tables/key-table.js';
import type { Statement } from '../connection/pipeline.js';
import { TransactionContext } from '../transaction/transaction-context.js';
import type { StepTable } from '../tables/step-table.js';
import { rolledBack } from '../transaction/commit-state.js';
import type { Tables } from '../tables/tables.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';

/**
 * Row locks and `lock()` take a transaction id too, but the app's own advisory locks do not. `$1` is
 * the lock that a borrowed lock connection holds. Where `$2`, a lock may be the session's, and last.
 */
const HAS_WRITTEN = `SELECT (pg_current_xact_id_if_assigned() IS NOT NULL OR NOT $2 AND EXISTS (
  SELECT FROM pg_locks WHERE (locktype, mode, pid) = ('advisory', 'ExclusiveLock', pg_backend_pid())
    AND (classid::bigint << 32 | objid::bigint)::text <> $1))::text`;

/** What a claim has learned of its key. */
export interface Found {
  keyLock: KeyLock;
  ttlMs: number;
  /** An expired record is in the way. */
  isExpired: boolean;
  begun?: StoredOperation;
  resumed?: NewRecord;
}

/** The commits that a request makes before its last: the start and the end of each step. */
export class RequestSteps implements StepLog {
  readonly begun?: StoredOperation;
  readonly resumed?: NewRecord;
  /** Set once the key may have a marker. */
  table?: StepTable;
  /** The running step's work, which can outlive a handler that has stopped waiting for it. */
  working?: Promise<unknown>;
  /** The furthest step that this owner knows of. */
  private last?: { operation: Operation; position: number; isFinished: boolean };

  constructor(
    /** The handler's, and after a turn that of the undos. */
    public unitOfWork: RequestUnitOfWork,
    private readonly tables: Tables,
    private readonly id: RecordId,
    private readonly found: Found,
  ) {
    this.resumed = found.resumed;
    const begun = (this.begun = found.begun);
    if (!begun) return;
    this.table = tables.steps;
    const position = begun.steps.length - 1;
    this.last = { operation: begun, position, isFinished: !!begun.steps[position].finishedAt };
  }

  private get transaction(): RequestTransaction {
    return this.unitOfWork.transaction;
  }

  async prepare(): Promise<void> {
    const { transaction } = this;
    const { stack, lazy } = transaction;
    const caller = this.caller();
    // A write that the handler did not await has yet to begin.
    await nextTurn();
    if (stack.homeOf(caller) === 'rolled back') throw rolledBack();
    if (stack.above().some(({ kind }) => kind !== 'root' && kind !== 'attempt')) {
      throw misuse(
        'step() cannot be called inside or beside an inner transaction, since a step commits by ' +
          'itself. Open the transaction inside the step.',
      );
    }
    await transaction.prepare(caller);
    if (lazy.hasBegun && stack.above().some(({ hasWritten }) => hasWritten)) {
      const hasSession = String(!!transaction.hooks.session?.mayHaveChanged);
      const check: Statement = [HAS_WRITTEN, this.found.keyLock.token ?? '', hasSession];
      const [{ rows }] = await lazy.enqueue(() => lazy.send([check]));
      if (rows[0][0] === 'true') {
        throw misuse(
          'A write or a lock was made before step(), which would commit it on every attempt. ' +
            'Move it into a step of its own, or after the last step.',
        );
      }
    }
    if (lazy.isConnected) await this.commit([], true);
  }

  async start(
    operation: Operation,
    position: number,
    name: string,
    refusal: NewRecord,
  ): Promise<void> {
    const { id, tables } = this;
    const table = (this.table ??= await tables.requireSteps());
    const statements = [table.start(id, operation, position, name, this.found.ttlMs)];
    if (position === 0) {
      // An older release's forget() leaves steps behind.
      statements.unshift(tables.keys.insertMarker(id, refusal), ...table.delete(id));
      statements.push(...table.insertCall(id, operation));
      if (this.found.isExpired) statements.unshift(tables.keys.deleteExpired(id));
    }
    await this.commit(
      statements,
      position > 0 || (operation.call?.note.length ?? 0) <= SMALL_BYTES,
    );
    this.last = { operation, position, isFinished: false };
  }

  async run<T>(work: () => Promise<T>): Promise<T> {
    const { transaction } = this;
    const context = await new TransactionContext(transaction, this.caller()).open('step');
    if (!context) throw rolledBack();
    const { frame } = context;
    try {
      const result = await (this.working = enterScope(context, work));
      // The handler may have failed while the commit was on its way.
      if (frame.state !== 'open') return result;
      frame.announce(true);
      transaction.stack.resume(transaction.stack.pop(frame, 'released'));
      return result;
    } catch (error) {
      await transaction.undo(frame);
      throw error;
    } finally {
      this.working = undefined;
    }
  }

  async finish(operation: Operation, position: number, result: Buffer): Promise<void> {
    const { transaction } = this;
    const frame = this.caller();
    if (frame.state === 'open') await transaction.prepare(frame, 'step');
    if (frame.state !== 'open') throw rolledBack('The step');
    const statement = this.table!.finish(this.id, operation, position, result);
    // This frame only holds the listeners, out of reach of a handler that fails meanwhile.
    const committing = new Frame('step');
    frame.passListenersTo(committing);
    try {
      await this.commit([statement], result.length <= SMALL_BYTES);
    } catch (error) {
      committing.announce(false);
      throw error;
    }
    committing.announce(true);
    this.last = { operation, position, isFinished: true };
  }

  async turn(
    step: TurningStep | undefined,
    keepsWrites: boolean,
    next?: UnitOfWork,
  ): Promise<void> {
    if (!keepsWrites) this.unitOfWork.undo();
    const statements: Statement[] = [];
    if (step) {
      if (this.last!.isFinished) statements.push(...this.fence());
      statements.push(this.table!.finish(this.id, step.operation, step.position, step.result));
    }
    await this.unitOfWork.finish(statements, (step?.result.length ?? 0) <= SMALL_BYTES);
    if (step) this.last = { ...step, isFinished: true };
    this.unitOfWork = next as RequestUnitOfWork;
    this.transaction.lazy.runUnder(this.found.keyLock);
  }

  /**
   * Goes with the answer, and fails if another owner has got further, or turned backward, while this
   * one's lock was lost: it makes the write that would have come next.
   */
  fence(): Statement[] {
    const { id, table, last } = this;
    if (!table || !last) return [];
    const { operation, position, isFinished } = last;
    return isFinished
      ? [table.start(id, operation, position + 1, '', 0)]
      : [table.finish(id, operation, position, Buffer.alloc(0))];
  }

  private async commit(statements: Statement[], isSmall: boolean): Promise<void> {
    const { transaction } = this;
    try {
      await transaction.commit(statements, isSmall);
    } catch (cause) {
      const error = refusalOf('The commit of a step is not certain', cause);
      if (error.retryable) transaction.lazy.lose(error);
      throw error;
    }
    for (const frame of transaction.stack.above()) frame.markCommitted();
  }

  private caller(): Frame {
    const frame = TransactionContext.frameIn(this.transaction);
    if (frame) return frame;
    throw misuse('step() cannot be called in outsideTransaction() or afterCommit().');
  }
}
