import { ISOLATION_LEVELS, type IsolationLevel } from '../../core/store.js';
import { transactionFailed } from '../errors.js';
import type { Frame, FrameKind } from './frame.js';
import { FrameStack } from './frame-stack.js';
import type { HandOver, Waker } from '../safety-nets/hand-over.js';
import type { FunctionCatalog } from '../safety-nets/session-state.js';
import { tighten } from '../connection/settings.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { haveChanged } from '../safety-nets/readings.js';
import {
  type AppStatement,
  inFailedTransaction,
  overlap,
  StatementRunner,
} from './statement-runner.js';
import { rolledBack } from './stragglers.js';
import { type Server, LazyTransaction, type TransactionTerms } from './lazy-transaction.js';

export interface StoreContext extends Server {
  handOver: HandOver;
  catalog: FunctionCatalog;
}

/** Postgres sees no deadlock when a request waits for a statement that waits for that request. */
export const OUTSIDE_LOCK_TIMEOUT_MS = 2_000;
const LIMIT_LOCK_WAITS: Statement = [
  `SELECT ${tighten('lock_timeout', `${OUTSIDE_LOCK_TIMEOUT_MS}`)}`,
];

const AGAIN = Symbol('again');

/** All the database work of one request: what a data layer sends its statements and transactions to. */
export class RequestTransaction implements Waker {
  readonly transaction: LazyTransaction;
  readonly stack: FrameStack;
  readonly statements: StatementRunner;
  readonly request: object;
  /** The `run()` calls that hold a lock in it. */
  nestedRuns = 0;
  private readonly inherited: Statement[];

  constructor(
    readonly shared: StoreContext,
    terms: TransactionTerms,
    /** The request's own, if this one was opened by `outsideTransaction()`. */
    readonly inside?: RequestTransaction,
  ) {
    this.transaction = new LazyTransaction(shared, terms, () => this.settings());
    this.stack = new FrameStack(terms.timeoutMs);
    this.statements = new StatementRunner(this.transaction, shared.catalog);
    this.request = inside?.request ?? this;
    this.inherited = inside ? [...inside.settings(), LIMIT_LOCK_WAITS] : [];
  }

  /** Resolves to pg's result, or to nothing if the statement belongs on the pool. */
  async run(base: Frame, statement: AppStatement): Promise<unknown> {
    const { transaction, stack, statements } = this;
    const { kind, own } = statement;
    if (kind === 'control') {
      const advice = "would end the request's transaction. Use dataSource.transaction().";
      throw statements.markRollbackOnly(new Error(`A raw BEGIN, COMMIT or ROLLBACK ${advice}`));
    }
    // An upload is read before its key is claimed, and a slow one must hold no connection.
    const isEarly = !transaction.keyLock && !this.inside && !transaction.isConnected;
    if (isEarly && kind === 'read' && !own && stack.state === 'open') return undefined;
    const waiting = this.waitForWaker();
    if (waiting) await waiting;
    const committing = this.shared.handOver.beforeStatement(this, statement.sql);
    if (committing) await committing;

    const perform = async (home: Frame, top: Frame): Promise<unknown> => {
      if (!transaction.isConnected && top.state === 'open') await transaction.connect();
      if (top.state !== 'open') {
        if (!transaction.hasBegun) await transaction.rollBack();
        return AGAIN;
      }
      try {
        return await statements.run(home, top, statement);
      } finally {
        this.noteAnswer();
      }
    };
    const enqueue = (home: Frame): Promise<unknown> => {
      const { top } = stack;
      return transaction.inQueue(() => perform(home, top));
    };
    const mayPass = (frame: Frame, isImpatient: boolean): boolean =>
      !statements.local.has(frame) && (isImpatient || !frame.hasWritten);
    for (;;) {
      if (own?.state === 'undone') throw rolledBack('The inner transaction');
      const result = await stack.inTurn(base, enqueue, kind === 'read' ? mayPass : undefined);
      if (result !== AGAIN) return result;
    }
  }

  /** Statements of ours in a frame. After a failure, the frame is empty. */
  async send(frame: Frame, writes: boolean, internal: Statement[]): Promise<Reply[]> {
    const { transaction, stack, statements } = this;
    const perform = async (): Promise<Reply[] | undefined> => {
      if (frame.state === 'open') await transaction.connect();
      if (frame.state !== 'open') return undefined;
      statements.savepoints.enter(frame, true);
      const replies = await transaction.send(internal).catch(async (error: unknown) => {
        await statements.undo(frame, error);
        throw error;
      });
      if (writes) statements.noteWrite(frame, frame.owner);
      this.noteAnswer();
      return replies;
    };
    await this.waitForWaker();
    const replies = await stack.inTurn(frame, () => transaction.inQueue(perform));
    if (!replies) throw rolledBack('The inner transaction');
    return replies;
  }

  /** Resolves to nothing if the request has ended. */
  async open(base: Frame, kind: FrameKind, owner?: object): Promise<Frame | undefined> {
    return this.stack.inTurn(base, () => this.stack.push(kind, owner));
  }

  /** Commits an inner transaction. If it rejects, the frame is still open. */
  async release(frame: Frame): Promise<void> {
    const { transaction, stack, statements } = this;
    const release = (): unknown => {
      if (frame.state === 'undone') throw rolledBack('The inner transaction');
      if (frame.state === 'released') return undefined;
      if (transaction.isBusy) return transaction.drained().then(() => AGAIN);
      const frames = stack.above(frame.parent);
      const failure = transaction.lost ?? frames.find(({ defect }) => defect)?.defect;
      if (failure) throw failure;
      if (frames.some((other) => other !== frame && other.kind !== 'attempt')) {
        throw statements.markRollbackOnly(overlap('one committed while another was open'));
      }
      // Once aborted, Postgres refuses a RELEASE, and answers a COMMIT with a quiet rollback.
      if (frame.isAborted && frame.level !== frame) throw inFailedTransaction();
      if (frame.isAborted) return this.undo(frame, true);
      if (statements.local.has(frame)) return this.endLocalState(frame).then(() => AGAIN);
      statements.savepoints.release(frame);
      return stack.resume(stack.pop(frame, 'released'));
    };
    while ((await stack.inTurn(frame, release)) === AGAIN);
  }

  /** Takes effect at once, and resolves when Postgres has followed. Never rejects. */
  async undo(frame: Frame, ownsNoOthers = frame.ownsNoOthers): Promise<void> {
    const { transaction, stack, statements } = this;
    if (frame.state !== 'open' || stack.isOver) return;
    const isBusy = transaction.isBusy;
    const frames = stack.pop(frame, 'undone');
    const undoing = transaction.inQueue(async () => {
      const isNeighbour = (other: Frame): boolean =>
        other.hasWriterOtherThan(frame.owner) || (!!other.owner && other.owner !== frame.owner);
      if (ownsNoOthers && frames.some(isNeighbour)) {
        statements.markRollbackOnly(overlap("one rolled back over another query runner's write"));
      }
      for (const each of frames) statements.local.discard(each);
      // A save() past the budget that has written nothing needs no undo.
      if (frame.kind === 'save' && !frame.hasWritten) statements.savepoints.release(frame);
      else await statements.undo(frame, 'a save() failed half-way');
      if (await haveChanged(transaction, frame.outsideReads ?? []).catch(() => true)) {
        statements.markRollbackOnly(overlap('one rolled back writes that the other had read'));
      }
      this.noteAnswer();
    });
    // A straggler's slow statement must not delay the answer, where no write would be lost with it.
    const isAll = frame.kind === 'root' || frame.kind === 'attempt';
    if (isBusy && isAll && !stack.above().some(({ hasWritten }) => hasWritten)) transaction.hurry();
    stack.resume(frames);
    for (const each of frames) each.announce(false);
    await undoing;
  }

  assertIsolation(asked: IsolationLevel | undefined): void {
    const { terms, isConnected, isBusy } = this.transaction;
    // Postgres runs READ UNCOMMITTED as READ COMMITTED.
    const rank = (level: IsolationLevel): number => Math.max(ISOLATION_LEVELS.indexOf(level), 1);
    if (!asked || rank(asked) <= rank(terms.isolationLevel)) return;
    if (this.inside && !isConnected && !isBusy) return void (terms.isolationLevel = asked);
    throw new Error(
      `An inner transaction asked for ${asked}, but the request runs at ${terms.isolationLevel}. ` +
        `Set @Idempotent({ isolationLevel: '${asked}' }).`,
    );
  }

  /** Waits for the work above `caller`. Rejects if what has been written cannot be committed. */
  async prepare(caller: Frame, isLast: boolean): Promise<void> {
    const { transaction, stack, statements } = this;
    try {
      if (stack.state === 'open' && stack.unsettled(caller)) await stack.settle(caller);
    } catch (error) {
      statements.markRollbackOnly(error as Error);
    }
    if (isLast && stack.state === 'open') stack.state = 'ending';
    while (transaction.isBusy) await transaction.drained();
    const doomed = stack.above().find(({ defect, isAborted }) => defect ?? isAborted);
    const failure = transaction.lost ?? statements.defect ?? doomed?.defect;
    if (failure ?? doomed)
      throw transactionFailed(failure ?? 'An open inner transaction had failed.');
  }

  /** Commits what has been written, with the statements. The next statement begins anew. */
  commit(statements: Statement[], isSmall: boolean): Promise<void> {
    const commit = this.transaction.inQueue(() => this.transaction.commit(statements, isSmall));
    this.shared.handOver.noteCommit(this, commit);
    return commit;
  }

  /** `ended` follows the last commit, and sends later statements to the pool. Never rejects. */
  end(state: 'ended' | 'aborted'): Promise<void> {
    const ending = this.transaction.end();
    this.stack.end(state);
    return ending;
  }

  /** Tells the fate of what `frame` writes, once that is known. */
  onEnd(frame: Frame, listener: (committed: boolean) => void): void {
    const home = this.stack.homeOf(frame);
    if (typeof home === 'string') listener(home === 'pool' && this.stack.state === 'ended');
    else home.onEnd(listener);
  }

  waitForWaker(isHandlerOver = false): Promise<void> | undefined {
    if (this.stack.isOver) return undefined;
    // Holding no lock, it can wait. Giving up would repeat a write that its waker then commits.
    const holdsNothing = isHandlerOver && this.statements.writes === 0;
    const patienceMs = holdsNothing ? this.transaction.terms.timeoutMs : undefined;
    return this.shared.handOver.wait(this.request, patienceMs)?.catch((error: Error) => {
      throw this.statements.markRollbackOnly(error);
    });
  }

  /** What the request has set outside any inner transaction holds in each of its transactions. */
  private settings(): Statement[] {
    const own = this.statements.local.carried();
    const statements = own.map((pair): Statement => ['SELECT set_config($1, $2, true)', ...pair]);
    return [...this.inherited, ...statements];
  }

  private noteAnswer(): void {
    if (this.stack.isOver) return;
    for (let frame: Frame | undefined = this.stack.top; frame; frame = frame.parent) {
      if (frame.hasWritten) return this.shared.handOver.noteAnswer(this, this.stack.top);
    }
  }

  private endLocalState(frame: Frame): Promise<void> {
    return this.transaction.inQueue(async () => {
      await this.statements.local.end(frame).catch(async (error: unknown) => {
        frame.isAborted = true;
        await this.statements.undo(frame, error);
        throw error;
      });
      this.noteAnswer();
    });
  }
}
