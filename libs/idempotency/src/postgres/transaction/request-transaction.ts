import { ISOLATION_LEVELS, type IsolationLevel } from '../../core/store.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { transactionFailed } from '../errors.js';
import type { StoreContext } from '../store-context.js';
import { CommitState, inFailedTransaction, overlap, rolledBack } from './commit-state.js';
import type { Frame } from './frame.js';
import { FrameStack } from './frame-stack.js';
import type { AppStatement, TransactionHooks } from './hooks.js';
import { Abandoned, LazyTransaction } from './lazy-transaction.js';
import { StatementRunner } from './statement-runner.js';
import { seesNewCommits, type TransactionTerms } from './terms.js';

export type HookFactory = (transaction: RequestTransaction) => TransactionHooks;

const AGAIN = Symbol('again');

/**
 * All the database work of one request, in three layers: `stack` says whose turn it is, `statements`
 * sets the savepoints, and `lazy` talks to Postgres. A method that is given a frame resolves to
 * nothing if that frame's code no longer belongs to the request.
 */
export class RequestTransaction {
  readonly state = new CommitState();
  readonly stack: FrameStack;
  readonly statements: StatementRunner;
  readonly lazy: LazyTransaction;
  readonly hooks: TransactionHooks;

  constructor(
    readonly store: StoreContext,
    readonly terms: TransactionTerms,
    private readonly createHooks: HookFactory,
    /** The transaction that this one was forked from. */
    readonly parent?: RequestTransaction,
  ) {
    this.stack = new FrameStack(terms.timeoutMs);
    this.hooks = createHooks(this);
    this.lazy = new LazyTransaction(store, terms, this.state, this.hooks);
    this.statements = new StatementRunner(this.lazy, this.state, this.hooks);
  }

  /** Another transaction of the same request, with the caller's settings, on its own connection. */
  fork(purpose: 'outside' | 'late', caller: Frame): RequestTransaction {
    const { lazy, terms } = this;
    const isSecond = lazy.isConnected || lazy.isBusy || terms.isSecond;
    const { isolationLevel } = purpose === 'late' ? terms : this.store.serverInfo;
    const own = { ...terms, purpose, isolationLevel, isSecond, settings: lazy.settings(caller) };
    return new RequestTransaction(this.store, own, this.createHooks, this);
  }

  /** Resolves to pg's result. */
  async run(base: Frame, statement: AppStatement): Promise<unknown> {
    const { stack, hooks } = this;
    hooks.onStatement(statement);
    if (statement.kind === 'control') {
      const advice =
        "would end the request's transaction. Use transaction(), or send it alone on a client of the pool.";
      throw this.state.markRollbackOnly(new Error(`A raw BEGIN, COMMIT or ROLLBACK ${advice}`));
    }
    const enqueue = (home: Frame): Promise<unknown> => {
      if (statement.own?.state === 'undone') throw rolledBack('The inner transaction');
      const { top } = stack;
      return this.lazy.enqueue(() => this.perform(home, top, statement));
    };
    const mayPass = (frame: Frame, hasWaited: boolean): boolean =>
      !hooks.session?.has(frame) && (hasWaited || !frame.hasWritten);
    try {
      for (;;) {
        const isRead = statement.kind === 'read';
        const result = await stack.inTurn(base, enqueue, isRead ? mayPass : undefined);
        if (result !== AGAIN) return result;
      }
    } catch (error) {
      if (error instanceof Abandoned) return error.result;
      throw error;
    }
  }

  /** Statements of ours in a frame. After a failure, the frame is empty. */
  async send(frame: Frame, writes: boolean, internal: Statement[]): Promise<Reply[] | undefined> {
    const { lazy, stack, statements } = this;
    const perform = async (home: Frame): Promise<Reply[] | undefined> => {
      if (home.state === 'open') await lazy.connect();
      if (home.state !== 'open') return undefined;
      statements.savepoints.enter(home, true);
      const replies = await lazy.send(internal).catch(async (error: unknown) => {
        if (home.state !== 'open') return undefined;
        await statements.undo(home, error);
        throw error;
      });
      if (writes) statements.noteWrite(home, home.owner);
      this.hooks.onAnswer(writes);
      return replies;
    };
    this.hooks.onStatement();
    return stack.inTurn(frame, (home) => lazy.enqueue(() => perform(home)));
  }

  /** Commits an inner transaction. If it rejects, the frame is still open. */
  async release(frame: Frame): Promise<void> {
    const { lazy, stack, state } = this;
    const release = (): unknown => {
      if (frame.state === 'undone') throw rolledBack('The inner transaction');
      if (frame.state === 'released') return undefined;
      if (lazy.isBusy) return lazy.drained().then(() => AGAIN);
      const failure = state.lostBecause ?? state.failureIn(stack.top, frame.parent);
      if (failure) throw failure;
      if (stack.above(frame).some(({ kind }) => kind !== 'attempt')) {
        throw state.refuse(overlap('one committed while another was open'));
      }
      // Once aborted, Postgres refuses a RELEASE, and answers a COMMIT with a quiet rollback.
      if (state.isAborted(frame) && frame.level !== frame) throw inFailedTransaction();
      if (state.isAborted(frame)) return this.undo(frame, true);
      if (this.hooks.session?.has(frame)) return this.endSessionState(frame).then(() => AGAIN);
      this.statements.savepoints.release(frame);
      return stack.resume(stack.pop(frame, 'released'));
    };
    while ((await stack.inTurn(frame, release)) === AGAIN);
  }

  /** Takes effect at once, and resolves when Postgres has followed. Never rejects. */
  async undo(frame: Frame, onlyOwnWrites = frame.mayUndoOnlyOwnWrites): Promise<void> {
    const { lazy, stack, statements, hooks } = this;
    if (frame.state !== 'open' || stack.isOver) return;
    const { isBusy } = lazy;
    const frames = stack.pop(frame, 'undone');
    const rollBack = async (): Promise<void> => {
      const isOthers = (other: Frame): boolean =>
        other.hasWriterOtherThan(frame.owner) || (!!other.owner && other.owner !== frame.owner);
      if (onlyOwnWrites && frames.some(isOthers)) {
        this.state.refuse(overlap("one rolled back over another query runner's write"));
      }
      // A save() past the budget that has written nothing needs no undo.
      if (frame.kind === 'save' && !frame.hasWritten) statements.savepoints.release(frame);
      else await statements.undo(frame, 'a save() failed half-way');
    };
    const undoing = lazy.enqueue(async () => {
      await hooks.aroundRollback(frames, rollBack);
      hooks.onAnswer(false);
    });
    // A slow statement that nobody awaits must not delay the answer, unless a write would go with it.
    const isAll = frame.kind === 'root' || frame.kind === 'attempt';
    if (isBusy && isAll && !stack.above().some(({ hasWritten }) => hasWritten)) lazy.abandonSoon();
    stack.resume(frames);
    for (const each of frames) each.announce(false);
    await undoing;
  }

  assertIsolation(asked: IsolationLevel | undefined): void {
    const { terms, lazy } = this;
    // Postgres runs READ UNCOMMITTED as READ COMMITTED.
    const rank = (level: IsolationLevel): number => Math.max(ISOLATION_LEVELS.indexOf(level), 1);
    if (!asked || rank(asked) <= rank(terms.isolationLevel)) return;
    if (this.parent && !lazy.isConnected && !lazy.isBusy)
      return void (terms.isolationLevel = asked);
    throw new Error(
      `An inner transaction asked for ${asked}, but the request runs at ${terms.isolationLevel}. ` +
        `Set @Idempotent({ isolationLevel: '${asked}' }).`,
    );
  }

  /**
   * Waits for the work above `caller`, and rejects if what has been written cannot be committed.
   * New work then waits for the end of `what`.
   */
  async prepare(caller: Frame, what?: 'request' | 'step'): Promise<void> {
    const { lazy, stack, state } = this;
    const checking = this.hooks.beforeCommit();
    if (checking) await checking;
    try {
      if (stack.unsettled(caller)) await stack.settle(caller);
    } catch (error) {
      state.markRollbackOnly(error as Error);
    }
    if (what) stack.close(what === 'step' ? caller : undefined);
    while (lazy.isBusy) await lazy.drained();
    const obstacle = stack.isOver ? (state.lostBecause ?? rolledBack()) : state.obstacle(stack.top);
    if (obstacle) throw transactionFailed(obstacle);
  }

  /** Commits what has been written, with the statements. The next statement begins anew. */
  commit(statements: Statement[], isSmall: boolean): Promise<void> {
    return this.lazy.enqueue(() => this.lazy.commit(statements, isSmall));
  }

  /** Follows the last commit, or takes its place. Never rejects. */
  end(state: 'committed' | 'rolled back'): Promise<void> {
    const ending = this.lazy.end();
    this.stack.end(state);
    return ending;
  }

  /** In the queue. */
  private async perform(home: Frame, top: Frame, statement: AppStatement): Promise<unknown> {
    const { lazy, statements, hooks } = this;
    const isOpen = (): boolean => top.state === 'open';
    const wasRead = statement.kind === 'read';
    try {
      const waiting = isOpen() && hooks.beforeStatement(statement, top);
      if (waiting) await waiting;
      if (!lazy.isConnected && isOpen()) await lazy.connect();
    } catch (error) {
      if (isOpen()) throw error;
    }
    // What has turned out to be no read must wait for its turn as a write does.
    const isOutOfTurn = wasRead && statement.kind !== 'read' && top !== home;
    if (!isOpen() || isOutOfTurn) {
      if (!lazy.hasBegun) await lazy.rollBack();
      return AGAIN;
    }
    if (this.mayReadAlone(statement, top)) return (await statements.readAlone(statement)) ?? AGAIN;
    try {
      return await statements.run(home, top, statement);
    } finally {
      hooks.onAnswer(statement.kind === 'write' || statement.kind === 'call');
    }
  }

  private mayReadAlone({ kind, isPlainRead }: AppStatement, top: Frame): boolean {
    const { lazy } = this;
    if (kind !== 'read' || top.level || !lazy.isPristine) return false;
    // An upload is read before its key is claimed, and the snapshot must be taken after that.
    const isBeforeClaim = !lazy.keyLock && !this.parent;
    return isBeforeClaim || (isPlainRead && seesNewCommits(this.terms));
  }

  private endSessionState(frame: Frame): Promise<void> {
    return this.lazy.enqueue(async () => {
      await this.hooks.session!.end(frame).catch(async (error: unknown) => {
        this.state.abort(frame);
        await this.statements.undo(frame, error);
        throw error;
      });
      this.hooks.onAnswer(false);
    });
  }
}
