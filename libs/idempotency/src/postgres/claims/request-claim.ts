import { ignore, within } from '../../core/async.js';
import type { Claim, NewRecord, RecordId } from '../../core/store.js';
import { SMALL_BYTES } from '../tables/key-table.js';
import type { Statement } from '../connection/pipeline.js';
import { takeNamedLock } from './named-lock.js';
import type { RequestUnitOfWork } from './request-unit-of-work.js';
import { type Found, RequestSteps } from './request-steps.js';
import type { Tables } from '../tables/tables.js';

/** A key that the lock connection holds, and the transactions that run under it. */
export class RequestClaim implements Claim {
  readonly steps?: RequestSteps;
  lingering?: Promise<void>;
  private readonly deadline: number;

  constructor(
    private readonly first: RequestUnitOfWork,
    private readonly tables: Tables,
    private readonly won: Found,
  ) {
    const id = won.keyLock.key?.id;
    this.steps = id && new RequestSteps(first, tables, id, won);
    this.deadline = performance.now() + won.keyLock.timeoutMs;
    first.transaction.lazy.runUnder(won.keyLock);
  }

  private get unitOfWork(): RequestUnitOfWork {
    return this.steps?.unitOfWork ?? this.first;
  }

  lock(name: string): Promise<void> {
    return takeNamedLock(this.first.transaction.store, name);
  }

  async commit(record: NewRecord): Promise<void> {
    const { unitOfWork } = this;
    const stepTable = this.steps?.table;
    const { store, terms } = unitOfWork.transaction;
    const { keyLock } = this.won;
    const id = keyLock.key?.id;
    const statements = id ? this.recording(id, record) : [];
    // At SERIALIZABLE, the predicate locks of a DELETE would make other operations fail.
    const deletesLater = terms.isolationLevel === 'SERIALIZABLE' && stepTable;
    if (stepTable && !deletesLater) statements.push(...stepTable.delete(id!));
    try {
      await unitOfWork.finish(statements, record.answer.body.length <= SMALL_BYTES);
      if (deletesLater) await store.locks.send(keyLock, stepTable.delete(id!)).catch(ignore);
    } catch (error) {
      await this.unlock();
      throw error;
    }
    store.locks.release(keyLock);
    await store.locks.leavePoolerIfIdle();
  }

  commitFailure(record: NewRecord): Promise<void> {
    this.unitOfWork.undo();
    return this.commit(record);
  }

  async release(): Promise<void> {
    this.unitOfWork.undo();
    await this.unitOfWork.finish([], true).catch(ignore);
    await this.unlockAfter(this.steps?.working);
  }

  async abandon(): Promise<void> {
    const { transaction } = this.unitOfWork;
    const { attempts } = transaction.stack;
    await transaction.end('rolled back');
    await this.unlockAfter(attempts.isIdle ? this.steps?.working : attempts.idle());
  }

  /** Work that is still running can commit nothing more, but may be calling another system. */
  private async unlockAfter(work: Promise<unknown> | undefined): Promise<void> {
    const remainingMs = this.deadline - performance.now();
    if (!work || remainingMs < 1) return this.unlock();
    this.lingering = within(remainingMs, work.catch(ignore)).then(() => this.unlock());
  }

  private recording(id: RecordId, record: NewRecord): Statement[] {
    const { keys } = this.tables;
    const { ttlMs, isExpired, resumed } = this.won;
    if (resumed) return [keys.deleteResumed(id), keys.insert(id, record, ttlMs)];
    const write = this.steps?.table
      ? keys.replaceMarker(id, record, ttlMs)
      : keys.insert(id, record, ttlMs);
    const fence = this.steps?.fence() ?? [];
    return isExpired ? [keys.deleteExpired(id), ...fence, write] : [...fence, write];
  }

  /** Awaited, so that a retry on another instance finds the key free. */
  private unlock(): Promise<void> {
    const { locks } = this.unitOfWork.transaction.store;
    locks.release(this.won.keyLock);
    return locks.flush();
  }
}
