import { ignore } from '../../core/async.js';
import type { UnitOfWork } from '../../core/unit-of-work.js';
import type { Claim, ClaimRequest, ClaimResult, NewRecord } from '../../core/store.js';
import { refusalOf, transactionFailed } from '../errors.js';
import type { Frame } from '../transaction/frame.js';
import { type KeyTable, readWhole } from '../tables/key-table.js';
import { lockIdOf } from '../tables/lock-id.js';
import { runOutside } from '../transaction/outside.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { TransactionContext, type Placed } from '../transaction/transaction-context.js';
import { rolledBack } from '../transaction/stragglers.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';

/** Each holds one of the server's few thousand lock slots until the commit. */
const MAX_NESTED_RUNS = 1_000;

/** `run()` inside a request: a frame, whose lock and record share the request's fate. */
export class NestedRun implements UnitOfWork, Placed {
  readonly isNested = true;
  readonly place: TransactionContext;
  private readonly workspace: RequestTransaction;
  private readonly opening: Promise<void>;
  private frame?: Frame;
  private threwOnFault = false;

  constructor(
    { workspace, frame }: TransactionContext,
    private readonly keys: KeyTable,
  ) {
    this.workspace = workspace;
    this.place = new TransactionContext(workspace, frame);
    // Opened at once, so that the request's commit waits for a run() that it did not await.
    this.opening = workspace.open(frame, 'run', this).then((own) => {
      if (!own) throw rolledBack("The request's transaction");
      this.frame = this.place.frame = own;
    });
    this.opening.catch(ignore);
  }

  get isLost(): boolean {
    return !!this.workspace.transaction.lost;
  }

  async claim({ id, ttlMs }: ClaimRequest): Promise<ClaimResult> {
    const { workspace, keys } = this;
    await this.opening;
    if (workspace.nestedRuns >= MAX_NESTED_RUNS) {
      throw transactionFailed(
        `A request may make at most ${MAX_NESTED_RUNS} run() calls. Make them outside the request, or in batches.`,
      );
    }
    const lock = lockIdOf(id!);
    // The lookup is a statement of its own, so that its snapshot is taken after the lock. At the
    // stricter levels the snapshot is older than the lock, and only the probe can be trusted.
    const seesLatest = workspace.transaction.terms.isolationLevel.startsWith('READ');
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
    if (locked.rows[0][0] !== 'true' || workspace.shared.locks.holds(lock))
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
      this.threwOnFault = this.workspace.statements.endsInFault;
      throw error;
    }
  }

  close(): void {}

  async prepare(): Promise<void> {
    await this.workspace.stack.settle(this.frame!);
  }

  undo(): void {
    void this.rollBack();
  }

  discard(): void {
    void this.rollBack();
  }

  isTransient(error: unknown): boolean {
    return this.isLost || this.threwOnFault || this.workspace.statements.isFault(error);
  }

  onEnd(callback: (committed: boolean) => void): void {
    this.workspace.onEnd(TransactionContext.frameIn(this.workspace) ?? this.place.frame, callback);
  }

  outside<T>(work: () => T | Promise<T>): Promise<T> {
    return runOutside(this.workspace.shared, work);
  }

  private hold(recording: (record: NewRecord) => Statement[]): Claim {
    const commit = async (record: NewRecord): Promise<void> => {
      try {
        await this.send(recording(record), true);
        await this.workspace.release(this.frame!);
        this.workspace.nestedRuns++;
      } catch (error) {
        await this.rollBack();
        throw error instanceof Error && !('severity' in error)
          ? transactionFailed(error)
          : refusalOf('run() was not stored', error);
      }
    };
    const rollBack = (): Promise<void> => this.rollBack();
    return { commit, commitFailure: rollBack, release: rollBack, abandon: rollBack };
  }

  private async rollBack(): Promise<void> {
    if (!this.frame) await this.opening.catch(ignore);
    if (this.frame) await this.workspace.undo(this.frame);
  }

  /** Sends them under the app's own role, since the request may have assumed one with fewer rights. */
  private async send(statements: Statement[], writes = false): Promise<Reply[]> {
    const { workspace } = this;
    const replies = await workspace.send(this.frame!, writes, [
      [
        `SELECT set_config('idempotency.role', current_setting('role'), true), set_config('role', $1, true)`,
        workspace.shared.serverInfo.role,
      ],
      ...statements,
      [`SELECT set_config('role', current_setting('idempotency.role'), true)`],
    ]);
    return replies.slice(1, -1);
  }
}
