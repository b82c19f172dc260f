import { ignore } from '../../core/async.js';
import type { EndListener, Setting, UnitOfWork } from '../../core/unit-of-work.js';
import type { Claim, ClaimRequest, ClaimResult, NewRecord } from '../../core/store.js';
import { refusalOf, transactionFailed } from '../errors.js';
import type { Frame } from '../transaction/frame.js';
import { type KeyTable, readWhole } from '../tables/key-table.js';
import { lockIdOf } from '../tables/lock-id.js';
import { runOutside } from '../transaction/outside.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { TransactionContext } from '../transaction/transaction-context.js';
import { rolledBack } from '../transaction/commit-state.js';
import { takeNamedLock } from './named-lock.js';
import { seesNewCommits } from '../transaction/terms.js';
import { inContext } from '../transaction/late-work.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';

/** Each holds one of the server's few thousand lock slots until the commit. */
const MAX_NESTED_RUNS = 1_000;
const committedRuns = new WeakMap<RequestTransaction, number>();

/** `run()` inside a request: a frame, whose lock and record share the request's fate. */
export class NestedRun implements UnitOfWork {
  readonly isNested = true;
  readonly context: TransactionContext;
  private readonly opening: Promise<void>;
  private frame?: Frame;
  private threwOnFault = false;

  constructor(
    caller: TransactionContext,
    private readonly keys: KeyTable,
  ) {
    this.context = new TransactionContext(caller.transaction, caller.frame);
    // Opened at once, so that the request's commit waits for a run() that it did not await.
    this.opening = inContext(caller, (base) => base.open('run', this)).then((own) => {
      if (!own) throw rolledBack();
      this.frame = Object.assign(this.context, own).frame;
    });
    this.opening.catch(ignore);
  }

  get isFailureFinal(): boolean {
    return this.transaction.state.isFailureFinal;
  }

  private get transaction(): RequestTransaction {
    return this.context.transaction;
  }

  settings(): readonly Setting[] {
    return this.transaction.lazy.settings();
  }

  async claim({ id, ttlMs }: ClaimRequest): Promise<ClaimResult> {
    await this.opening;
    const { transaction, keys } = this;
    if ((committedRuns.get(transaction) ?? 0) >= MAX_NESTED_RUNS) {
      throw transactionFailed(
        `A request may make at most ${MAX_NESTED_RUNS} run() calls. Make them outside the request, or in batches.`,
      );
    }
    const lock = lockIdOf(id!);
    // The lookup is a statement of its own, so that its snapshot is taken after the lock. At the
    // stricter levels the snapshot is older than the lock, and only the probe can be trusted.
    const seesLatest = seesNewCommits(transaction.terms);
    const check: Statement[] = seesLatest
      ? [keys.lookUpWhole(id!)]
      : [['SAVEPOINT probe'], keys.probe(id!), ['ROLLBACK TO SAVEPOINT probe'], ['RELEASE probe']];
    const [locked, ...checked] = await this.send([
      ['SELECT pg_try_advisory_xact_lock($1)::text', lock],
      ...check,
    ]);
    const isFree = !seesLatest && checked[1].rowCount === 1;
    const found = isFree
      ? 'absent'
      : readWhole(seesLatest ? checked[0] : (await this.send([keys.lookUpWhole(id!)]))[0]);

    if (typeof found !== 'string') return { state: 'finished', record: found };
    // On a borrowed lock connection, the locks of this instance's other keys look like our own.
    if (locked.rows[0][0] !== 'true' || transaction.store.locks.holds(lock))
      return { state: 'in_flight' };
    if (found === 'unfinished') return { state: 'unknown' };
    const clearing = found === 'expired' ? [keys.deleteExpired(id!)] : [];
    return {
      state: 'claimed',
      claim: this.hold((record) => [...clearing, keys.insert(id!, record, ttlMs)]),
    };
  }

  async attempt<T>(work: () => Promise<T>): Promise<T> {
    try {
      return await work();
    } catch (error) {
      this.threwOnFault = this.transaction.statements.endsInFault;
      throw error;
    }
  }

  close(): void {}

  async prepare(): Promise<void> {
    await this.transaction.stack.settle(this.frame!);
  }

  undo(): void {
    void this.rollBack();
  }

  discard(): void {
    void this.rollBack();
  }

  isTransient(error: unknown): boolean {
    const { state, statements } = this.transaction;
    return !!state.lostBecause || this.threwOnFault || statements.isFault(error);
  }

  onEnd(callback: EndListener): void {
    this.context.onCallersEnd(callback);
  }

  outside<T>(work: () => T | Promise<T>): Promise<T> {
    return runOutside(this.transaction.store, work);
  }

  private hold(recording: (record: NewRecord) => Statement[]): Claim {
    const commit = async (record: NewRecord): Promise<void> => {
      try {
        await this.send(recording(record), true);
        await this.transaction.release(this.frame!);
        committedRuns.set(this.transaction, (committedRuns.get(this.transaction) ?? 0) + 1);
      } catch (error) {
        await this.rollBack();
        throw error instanceof Error && !('severity' in error)
          ? transactionFailed(error)
          : refusalOf('run() was not stored', error);
      }
    };
    const rollBack = (): Promise<void> => this.rollBack();
    const lock = (name: string): Promise<void> => takeNamedLock(this.transaction.store, name);
    return { lock, commit, commitFailure: rollBack, release: rollBack, abandon: rollBack };
  }

  private async rollBack(): Promise<void> {
    if (!this.frame) await this.opening.catch(ignore);
    if (this.frame) await this.transaction.undo(this.frame);
  }

  /** Sends them under the app's own role, since the request may have assumed one with fewer rights. */
  private async send(statements: Statement[], writes = false): Promise<Reply[]> {
    const all: Statement[] = [
      [
        `SELECT set_config('idempotency.role', current_setting('role'), true), set_config('role', $1, true)`,
        this.transaction.store.serverInfo.role,
      ],
      ...statements,
      [`SELECT set_config('role', current_setting('idempotency.role'), true)`],
    ];
    const replies = await inContext(this.context, ({ transaction, frame }) =>
      transaction.send(frame, writes, all),
    );
    if (!replies) throw rolledBack('The inner transaction');
    return replies.slice(1, -1);
  }
}
