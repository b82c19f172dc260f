import { ignore } from '../core/async.js';
import type { Claim, NewRecord } from '../core/store.js';
import { IdempotencyException, messageOf, unavailable } from '../core/exception.js';
import type { Statement } from '../transaction/batch.js';
import type { DataSourceJoin } from '../transaction/data-source-join.js';
import type { Frame } from '../transaction/frame.js';
import { isTransientPgError, pgError } from '../transaction/pg.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';
import { BEFORE_WORK, type Recorder } from './inquiry.js';
import { TABLE } from './migration.js';

const UNDO_WORK: Statement = [`ROLLBACK TO SAVEPOINT ${BEFORE_WORK}`];

/** What the claim of a whole transaction and the claim of a savepoint have in common. */
abstract class FrameClaim {
  protected readonly transaction: RequestTransaction;

  constructor(
    private readonly join: DataSourceJoin,
    readonly scope: Frame,
    protected readonly recorder: Recorder,
  ) {
    this.transaction = scope.transaction;
  }

  isTransient(error: unknown): boolean {
    const { lease, queue } = this.transaction;
    return !!lease.lost || queue.sawTransientError || isTransientPgError(error);
  }

  afterCommit(callback: () => void): void {
    if (this.transaction.state === 'committed') callback();
    else this.callerFrame().live.afterCommit.push(callback);
  }

  protected callerFrame(): Frame {
    const current = this.join.currentFrame();
    return current?.transaction === this.transaction ? current : this.scope;
  }

  protected refusal(error: unknown): IdempotencyException {
    // With the key's row there first, a retry gets that answer.
    const lostRace = pgError(error).constraint === `${TABLE}_pkey`;
    if (lostRace || this.isTransient(error)) return unavailable('The commit is not certain', error);
    return new IdempotencyException('idempotency_transaction_failed', messageOf(error), error);
  }
}

/** A transaction that holds the key's lock, with a savepoint between the lock and the work. */
export class TransactionClaim extends FrameClaim implements Claim {
  prepare(): Promise<void> {
    return this.transaction.prepare(this.callerFrame()).catch((error: unknown) => {
      throw this.refusal(error);
    });
  }

  commit(record: NewRecord): Promise<void> {
    return this.finish(this.recorder(record), true);
  }

  commitFailure(record: NewRecord): Promise<void> {
    return this.finish([UNDO_WORK, ...this.recorder(record)], false);
  }

  undo(): void {
    this.transaction.undo(UNDO_WORK);
  }

  release(): Promise<void> {
    return this.transaction.abort();
  }

  abandon(): Promise<void> {
    return this.transaction.abort();
  }

  private finish(statements: Statement[], keepsWork: boolean): Promise<void> {
    return this.transaction.commit(statements, keepsWork).catch((error: unknown) => {
      // Only the server's own verdict proves that nothing was committed.
      if (pgError(error).severity || error === this.transaction.queue.aborted)
        throw this.refusal(error);
      throw unavailable('The commit is not certain', error);
    });
  }
}

/** `run()` inside a request: a savepoint, whose record and lock share the request's fate. */
export class SavepointClaim extends FrameClaim implements Claim {
  async commit(record: NewRecord): Promise<void> {
    const { transaction, scope } = this;
    const tooLate = (): never => {
      throw new Error('The request ended before a run() that it did not await.');
    };
    try {
      await transaction.inTurn(
        scope,
        'write',
        () => transaction.send(this.recorder(record)),
        tooLate,
      );
      scope.hasWrites = true;
      await transaction.release(scope);
    } catch (error) {
      await this.release();
      throw this.refusal(error);
    }
  }

  /** `run()` stores no failures. */
  commitFailure(): Promise<void> {
    return this.release();
  }

  release(): Promise<void> {
    return this.transaction.rollBack(this.scope).catch(ignore);
  }

  abandon(): Promise<void> {
    return this.release();
  }
}
