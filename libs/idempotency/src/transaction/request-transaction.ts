import { setImmediate as nextTurn } from 'node:timers/promises';
import { deferred, type Deferred, LATE, within } from '../core/async.js';
import { contained } from '../core/log.js';
import { leaveScopes } from '../core/scope.js';
import { ISOLATION_LEVELS, type IsolationLevel } from '../core/store.js';
import type { Reply, Statement } from './batch.js';
import { Frame, type FrameKind, type Member } from './frame.js';
import type { Lease } from './lease.js';
import { OverlapGuard, overlap } from './overlap-guard.js';
import type { SqlKind } from './sql-kind.js';
import { StatementQueue } from './statement-queue.js';

/** How long a hand-made transaction may stay open after its request, for an unawaited commit. */
const MANUAL_COMMIT_GRACE_MS = 1_000;

export interface TransactionTerms {
  isolationLevel: IsolationLevel;
  timeoutMs: number;
  isWorking?: () => boolean;
  /** Opened by `outsideTransaction()`. */
  isOutside?: boolean;
}

/**
 * One database transaction that many query runners share. Inner transactions form a stack of
 * savepoints, which changes in the same tick as its statement is queued, so both keep one order.
 */
export class RequestTransaction {
  readonly root: Frame = new Frame(this, 'root');
  readonly queue: StatementQueue;
  readonly guard = new OverlapGuard();
  state: 'open' | 'ending' | 'committed' | 'rolled back' = 'open';
  mayHaveSetRole = false;
  /** Unreleased runners whose `save()` relies on this transaction in place of one of its own. */
  readonly savers = new Set<object | undefined>();
  /** A failure that forbids the commit, even if the handler catches it. */
  private defect?: Error;
  private top: Frame = this.root;
  private ending?: Deferred<void>;
  private endedAt = 0;
  private isCommitting = false;

  constructor(
    readonly owner: object,
    readonly lease: Lease,
    readonly terms: TransactionTerms,
  ) {
    this.queue = new StatementQueue(lease);
  }

  /** Timers and listeners inherit a request's context for good, so a rollback stops mattering. */
  get isOver(): boolean {
    if (this.state !== 'rolled back') return this.state === 'committed';
    return !this.terms.isWorking?.() && performance.now() - this.endedAt > this.terms.timeoutMs;
  }

  assertIsolation(asked: IsolationLevel | undefined): void {
    const actual = this.terms.isolationLevel;
    // Postgres runs READ UNCOMMITTED as READ COMMITTED.
    const rank = (level: IsolationLevel): number => Math.max(ISOLATION_LEVELS.indexOf(level), 1);
    if (!asked || rank(asked) <= rank(actual)) return;
    throw new Error(
      `An inner transaction asked for ${asked}, but the request runs at ${actual}. ` +
        `Set @Idempotent({ isolationLevel: '${asked}' }).`,
    );
  }

  condemn(defect: Error): Error {
    this.defect ??= defect;
    return defect;
  }

  /**
   * Calls `action` with the frame that it will run in, once no scoped transaction that the caller
   * is not part of is open. Calls `afterwards` instead if the request has ended by then.
   */
  async inTurn<T>(
    base: Frame,
    kind: SqlKind,
    action: (top: Frame) => T | Promise<T>,
    afterwards: () => T | Promise<T>,
    runner?: object,
  ): Promise<T> {
    for (;;) {
      if (this.isOver) return afterwards();
      if (this.state === 'rolled back') throw rolledBack("The request's transaction");
      if (base.live.state === 'undone') throw rolledBack('The inner transaction');
      if (this.state === 'ending' && !this.savers.has(runner)) {
        await (this.ending ??= deferred()).promise;
        continue;
      }
      // A plain read harms nobody, and the open transaction may be waiting for its result.
      const blocker = kind === 'read' ? undefined : this.above(base.live).find(isScoped);
      if (!blocker) return action(this.top);
      await blocker.closed();
    }
  }

  /** The open frames inside `base`, innermost first. */
  above(base: Frame): Frame[] {
    const frames: Frame[] = [];
    for (let frame = this.top; frame !== base && frame.parent; frame = frame.parent) {
      frames.push(frame);
    }
    return frames;
  }

  /** Must be called in turn. */
  async open(kind: FrameKind, owner: object): Promise<Frame> {
    const frame = (this.top = new Frame(this, kind, this.top, owner));
    try {
      await this.send([[`SAVEPOINT ${frame.savepoint}`]]);
      return frame;
    } catch (error) {
      this.discard(frame);
      throw error;
    }
  }

  /** Leaves the frame open if it rejects, so that the caller can roll it back. */
  async release(frame: Frame): Promise<void> {
    await this.queue.drained();
    const release = async (): Promise<void> => {
      if (this.queue.aborted) throw this.queue.aborted;
      if (this.top !== frame) throw this.condemn(overlap('one committed while another was open'));
      this.top = frame.parent!;
      frame.close('released');
      await this.send([[`RELEASE SAVEPOINT ${frame.savepoint}`]]);
    };
    await this.inTurn(frame, 'write', release, () => undefined);
  }

  async rollBack(frame: Frame): Promise<void> {
    if (this.state !== 'open' || frame.state !== 'open') return;
    const frames = [...this.above(frame), frame];
    const isNeighbour = (other: Frame): boolean =>
      frame.kind === 'manual' && other.owner !== frame.owner;
    if (frame.hasForeignWrites || frames.some(isNeighbour)) {
      this.condemn(overlap("one rolled back over another query runner's write"));
    }
    if (frames.some(({ wasReadFromOutside }) => wasReadFromOutside)) {
      this.condemn(overlap('one rolled back writes that the other had read'));
    }
    this.discard(frame);
    const { savepoint } = frame;
    await this.send([[`ROLLBACK TO SAVEPOINT ${savepoint}`], [`RELEASE SAVEPOINT ${savepoint}`]]);
    await announce(frames, 'Rollback');
  }

  send(statements: Statement[]): Promise<Reply[]> {
    return this.queue.push(() => this.lease.send(statements));
  }

  /**
   * Lets unawaited work reach a point where it can be committed, then admits no more.
   * `caller` stays open: an `@Res()` handler may end its answer inside a transaction.
   */
  async prepare(caller: Frame): Promise<void> {
    // With nothing to wait for, this tick ends it: what an `@Res()` handler does next is not a part.
    if (this.top !== this.root || this.root.members.size > 0) {
      await this.settle(caller);
      for (const member of membersOf(this.openFrames())) await member.announce('Commit', 'Before');
      await this.settle(caller);
    }
    if (this.state === 'open') this.state = 'ending';
    if (this.savers.size > 0) await this.finishSaves();
    if (this.queue.isBusy) await this.queue.drained();
    const failure = this.lease.lost ?? this.defect ?? this.queue.aborted;
    if (failure) throw failure;
  }

  /** Gives the work up and frees its row locks, while the transaction stays open for the record. */
  undo(statement: Statement): void {
    if (this.state !== 'open' && this.state !== 'ending') return;
    this.end('rolled back');
    this.lease.sendUnawaited(this.queue.drained(), [statement]);
  }

  /** Sends the last statements and `COMMIT`. With `keepsWork` false, they undo the work first. */
  async commit(statements: Statement[], keepsWork: boolean): Promise<void> {
    if (!keepsWork) this.end('rolled back');
    else if (this.state === 'rolled back') throw rolledBack("The request's transaction");
    else this.state = 'ending';
    try {
      if (this.queue.isBusy) await this.queue.drained();
      this.isCommitting = true;
      const replies = await this.lease.send([...statements, ['COMMIT']]);
      if (replies.at(-1)?.command !== 'COMMIT')
        throw this.queue.aborted ?? rolledBack('The commit');
    } catch (error) {
      this.isCommitting = false;
      await this.abort();
      throw error;
    }
    this.lease.release();
    if (keepsWork) this.end('committed');
  }

  /** A statement that is still running is stopped by closing its connection. */
  async abort(): Promise<void> {
    this.end('rolled back');
    if (this.queue.isBusy || this.isCommitting)
      this.lease.destroy(rolledBack("The request's transaction"));
    else await this.lease.rollBack();
  }

  private async settle(caller: Frame): Promise<void> {
    while (this.state === 'open' && this.top !== this.root && this.top !== caller.live) {
      if (isScoped(this.top)) await this.top.closed();
      else if (this.terms.isWorking?.()) return;
      else if ((await within(MANUAL_COMMIT_GRACE_MS, this.top.closed())) === LATE) {
        throw this.condemn(
          new Error('A hand-made transaction was never committed or rolled back.'),
        );
      }
    }
  }

  /** A `save()` sends each statement as the last one returns, so a quiet turn means that it is done. */
  private async finishSaves(): Promise<void> {
    do await this.queue.drained().then(() => nextTurn());
    while (this.savers.size > 0 && this.queue.isBusy);
    this.savers.clear();
  }

  private openFrames(): Frame[] {
    return [this.root, ...this.above(this.root).reverse()];
  }

  private discard(frame: Frame): void {
    if (frame.state !== 'open') return;
    for (const inner of [...this.above(frame), frame]) inner.close('undone');
    this.top = frame.parent ?? frame;
  }

  private end(state: 'committed' | 'rolled back'): void {
    if (this.state === 'committed' || this.state === 'rolled back') return;
    this.state = state;
    this.endedAt = performance.now();
    this.ending?.resolve();
    const frames = this.openFrames();
    if (state === 'committed') {
      for (const frame of frames.reverse()) frame.close('released');
      for (const callback of this.root.afterCommit) callback();
      void leaveScopes(() => announce([this.root], 'Commit'));
    } else {
      this.queue.refuseWith(rolledBack("The request's transaction"));
      this.discard(this.root);
      void leaveScopes(() => announce(frames, 'Rollback'));
    }
  }
}

function isScoped(frame: Frame): boolean {
  return frame.kind === 'scoped';
}

function rolledBack(what: string): Error {
  return new Error(`${what} was rolled back, so no more statements can run in it.`);
}

function membersOf(frames: Frame[]): Set<Member> {
  return new Set(frames.flatMap((frame) => [...frame.members]));
}

async function announce(frames: Frame[], event: 'Commit' | 'Rollback'): Promise<void> {
  for (const member of membersOf(frames)) {
    await contained(`An afterTransaction${event} subscriber`, () =>
      member.announce(event, 'After'),
    );
  }
}
