import { ignore, within } from '../core/async.js';
import type {
  Claim,
  NewRecord,
  Operation,
  RecordId,
  StepLog,
  StoredOperation,
} from '../core/store.js';
import { SMALL_BYTES } from './key-table.js';
import type { Hold } from './lock-session.js';
import type { Statement } from './packet.js';
import type { RequestEffects } from './request-effects.js';
import type { StepTable } from './step-table.js';
import type { Tables } from './tables.js';

export interface Won {
  hold: Hold;
  ttlMs: number;
  /** An expired record is in the way. */
  isExpired: boolean;
  begun?: StoredOperation;
}

/** A key that the lock connection holds, and the transactions that run under it. */
export class RequestClaim implements Claim, StepLog {
  readonly steps: StepLog = this;
  readonly begun?: StoredOperation;
  private readonly deadline: number;
  /** Set once the key may have a marker. */
  private stepTable?: StepTable;

  constructor(
    private readonly effects: RequestEffects,
    private readonly tables: Tables,
    private readonly won: Won,
  ) {
    this.begun = won.begun;
    if (won.begun) this.stepTable = tables.steps;
    this.deadline = performance.now() + won.hold.timeoutMs;
    effects.workspace.transaction.hold = won.hold;
  }

  async commit(record: NewRecord): Promise<void> {
    const { effects, stepTable } = this;
    const { shared, transaction } = effects.workspace;
    const { hold } = this.won;
    const id = hold.key?.id;
    const statements = id ? this.recording(id, record) : [];
    // At SERIALIZABLE, the predicate locks of a DELETE would make other operations fail.
    const deletesLater = transaction.terms.isolationLevel === 'SERIALIZABLE' && stepTable;
    if (stepTable && !deletesLater) statements.push(stepTable.delete(id!));
    try {
      await effects.finish(statements, record.answer.body.length <= SMALL_BYTES);
      if (deletesLater) await shared.locks.send(hold, [stepTable.delete(id!)]).catch(ignore);
    } catch (error) {
      await this.unlock();
      throw error;
    }
    shared.locks.release(hold);
  }

  commitFailure(record: NewRecord): Promise<void> {
    this.effects.undo();
    return this.commit(record);
  }

  async release(): Promise<void> {
    this.effects.undo();
    await this.effects.finish([], true).catch(ignore);
    await this.unlock();
  }

  async abandon(): Promise<void> {
    const { workspace, attempts } = this.effects;
    await workspace.end('aborted');
    const remainingMs = this.deadline - performance.now();
    if (workspace.stack.runningAttempts === 0 || remainingMs < 1) return this.unlock();
    // The handler can write nothing more, but may be calling another system.
    void within(remainingMs, attempts.idle()).then(() => this.unlock());
  }

  async start(
    operation: Operation,
    position: number,
    name: string,
    refusal: NewRecord,
  ): Promise<void> {
    const { keys } = this.tables;
    const steps = (this.stepTable ??= await this.tables.requireSteps());
    const { id } = this.won.hold.key!;
    const statements = [steps.start(id, operation, position, name, this.won.ttlMs)];
    if (position === 0) {
      // An older release's forget() leaves steps behind.
      statements.unshift(...this.clearing(id), keys.insertMarker(id, refusal), steps.delete(id));
    }
    await this.effects.commitSoFar(statements, true);
  }

  finish(operation: Operation, position: number, result: Buffer): Promise<void> {
    const statement = this.stepTable!.finish(this.won.hold.key!.id, operation, position, result);
    return this.effects.finishStep([statement], result.length <= SMALL_BYTES);
  }

  private recording(id: RecordId, record: NewRecord): Statement[] {
    const { keys } = this.tables;
    if (this.stepTable)
      return [...this.clearing(id), keys.replaceMarker(id, record, this.won.ttlMs)];
    return [...this.clearing(id), keys.insert(id, record, this.won.ttlMs)];
  }

  private clearing(id: RecordId): Statement[] {
    return this.won.isExpired ? [this.tables.keys.deleteExpired(id)] : [];
  }

  /** Awaited, so that a retry on another instance finds the key free. */
  private unlock(): Promise<void> {
    const { locks } = this.effects.workspace.shared;
    locks.release(this.won.hold);
    return locks.flush();
  }
}
