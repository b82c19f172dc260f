import { ignore } from '../../core/async.js';
import { unavailable } from '../../core/exception.js';
import type { IsolationLevel } from '../../core/store.js';
import type { KeyLock } from '../locks/claim-queue.js';
import { FENCE, sqlState, STATEMENT_IS_GONE } from '../errors.js';
import { type Connection, ROLLBACK_TIMEOUT_MS } from '../connection/connection.js';
import type { LockManager } from '../locks/lock-manager.js';
import { CHECK_DEFERRED, SERVER_TIMEOUT_MARGIN_MS } from '../locks/lock-statements.js';
import type { AppQuery, Pipeline, Reply, Statement } from '../connection/pipeline.js';
import type { Pool } from '../connection/pool.js';
import { rolledBack } from './stragglers.js';
import type { ServerInfo } from '../connection/server-info.js';

/** How long a rollback waits for a statement that is running, before it closes the connection. */
const STRAGGLER_GRACE_MS = 250;

export interface Server {
  pool: Pool;
  locks: LockManager;
  serverInfo: ServerInfo;
}

export interface TransactionTerms {
  isolationLevel: IsolationLevel;
  timeoutMs: number;
  /** Its request holds another connection. */
  isSecond: boolean;
}

/**
 * A request's connection and its transaction, both taken at the first statement and given back at
 * the end. The next statement begins anew. All use of it goes through `inQueue`.
 */
export class LazyTransaction {
  keyLock?: KeyLock;
  /** The connection holds a setting or a lock, so it is kept until `end` and then closed. */
  hasSessionState = false;
  private failure?: Error;
  private hasEnded = false;
  private lease?: Connection;
  private isOpen = false;
  private prepended: Statement[] = [];
  private running?: Pipeline;
  private unfinished = 0;
  private tail: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly server: Server,
    readonly terms: TransactionTerms,
    /** Sent after each `BEGIN`. */
    private readonly settings: () => Statement[],
  ) {}

  /** Why nothing more may be committed, as when it is unknown what the server did. */
  get lost(): Error | undefined {
    if (this.hasEnded) this.failure ??= rolledBack("The request's transaction");
    return this.failure;
  }

  get hasBegun(): boolean {
    return this.isOpen;
  }

  get isConnected(): boolean {
    return !!this.lease;
  }

  get isBusy(): boolean {
    return this.unfinished > 0;
  }

  drained(): Promise<unknown> {
    return this.tail;
  }

  inQueue<T>(work: () => Promise<T>): Promise<T> {
    const result = this.unfinished++ ? this.tail.then(work) : work();
    const done = (): void => void this.unfinished--;
    this.tail = result.then(done, done);
    return result;
  }

  /** Rides ahead of the next statement. */
  prepend(statement: Statement): void {
    this.prepended.push(statement);
  }

  async connect(): Promise<void> {
    if (this.lost) throw this.lost;
    if (this.lease) return;
    const { isolationLevel, timeoutMs, isSecond } = this.terms;
    const clientId = this.keyLock?.key?.id.clientId;
    const wish = { clientId, isolationLevel, isSecond, patienceMs: timeoutMs };
    const lease = await this.server.pool.lease(wish, this.server.locks).catch((error: unknown) => {
      throw unavailable('The request got no database connection', error);
    });
    this.lease = lease;
    lease.onLost = (error) => {
      if (this.lease !== lease) return;
      this.lose(unavailable('The transaction was lost', error));
    };
    if (!this.lost) return;
    await this.rollBack();
    throw this.lost as Error;
  }

  async send(statements: Statement[]): Promise<Reply[]> {
    const { replies } = await this.exchange(statements);
    return replies.slice(replies.length - statements.length);
  }

  async run(app: AppQuery): Promise<unknown> {
    return (await this.exchange([], app)).result;
  }

  /** Commits the statements with what the transaction holds. Small ones need no transaction. */
  async commit(statements: Statement[], isSmall: boolean): Promise<void> {
    const { keyLock, server } = this;
    if (this.lost) throw this.lost;
    if (!this.isOpen && statements.length === 0) return this.rollBack();
    if (!this.lease && isSmall && keyLock && (await server.locks.send(keyLock, statements))) return;
    await this.connect();
    const lease = this.lease!;
    const checks = lease.isLoan ? [CHECK_DEFERRED] : [];
    try {
      const last = [
        ...checks,
        server.serverInfo.beforeCommit,
        ...statements,
        lease.ending('COMMIT'),
      ];
      if ((await this.send(last)).at(-1)!.command !== 'COMMIT') throw rolledBack('The commit');
    } catch (error) {
      await this.rollBack();
      throw error;
    }
    this.ended();
  }

  /** Never rejects: a connection that cannot roll back is closed. */
  async rollBack(): Promise<void> {
    const { lease } = this;
    if (lease && this.hasSessionState && !this.lost) {
      if (this.isOpen)
        await lease.sendWithin(ROLLBACK_TIMEOUT_MS, [lease.ending('ROLLBACK')]).catch(ignore);
      return this.ended();
    }
    const mustRollBack = this.isOpen || lease?.hasBegun;
    this.detach();
    if (mustRollBack) await lease?.rollBack();
    else lease?.release();
  }

  /** Closes the connection if the statement that is running takes long. The next one begins anew. */
  hurry(): void {
    const { running } = this;
    const close = (): void => {
      if (!running || this.running !== running) return;
      this.detach()?.destroy(rolledBack("The request's transaction"));
    };
    setTimeout(close, STRAGGLER_GRACE_MS).unref();
  }

  /** Gives up for good. A statement that is still running is stopped by closing its connection. */
  async end(): Promise<void> {
    this.hasEnded = true;
    if (!this.lease) return;
    if (this.isBusy || this.hasSessionState) this.detach()!.destroy(this.lost!);
    else await this.rollBack();
  }

  lose(error: Error): void {
    this.failure ??= error;
    this.detach()?.destroy(error);
  }

  private async exchange(
    statements: Statement[],
    app?: AppQuery,
    mayRetry = true,
  ): Promise<Pipeline & { result: unknown }> {
    if (!this.lease || this.lost) await this.connect();
    const [lease, keyLock, prepended] = [this.lease!, this.keyLock, this.prepended];
    const wasOpen = this.isOpen;
    const settings = wasOpen ? [] : this.settings();
    const internal = wasOpen ? [] : [this.begin(lease)];
    // On the very connection that holds the key's lock, it needs no proof.
    const needsProof = keyLock?.key && !keyLock.isCovered && keyLock.token !== lease.lentUnder;
    const proven = needsProof ? keyLock.token : undefined;
    const proofAt = proven ? internal.length : -1;
    if (proven || !wasOpen) internal.push(this.secure(proven));
    const prefixLength = internal.push(...settings, ...prepended);
    const pipeline = { internal, app, replies: [] as Reply[], result: undefined as unknown };
    internal.push(...statements);
    this.running = pipeline;
    this.isOpen = true;
    this.prepended = [];
    try {
      pipeline.result = await lease.exchange(pipeline);
      return pipeline;
    } catch (error) {
      const [state, failedAt] = [sqlState(error), pipeline.replies.length];
      if (this.lease !== lease || !state || failedAt >= prefixLength) throw error;
      const isUnproven = state === FENCE && failedAt === proofAt;
      if ((isUnproven || state === STATEMENT_IS_GONE) && !wasOpen && mayRetry) {
        await this.rollBack();
        if (isUnproven) await this.server.locks.reclaim(keyLock!, proven!).catch(ignore);
        this.prepended = prepended;
        return await this.exchange(statements, app, false);
      }
      const what = failedAt === proofAt ? "The key's lock was lost" : 'The transaction was lost';
      this.lose(unavailable(what, error));
      throw this.lost!;
    } finally {
      this.running = undefined;
      if (proven && this.lease === lease && pipeline.replies.length > proofAt)
        keyLock!.isCovered = true;
    }
  }

  private begin(lease: Connection): Statement {
    const verb = lease.hasBegun ? 'SET TRANSACTION' : 'BEGIN';
    lease.hasBegun = lease.isLoan;
    return [`${verb} ISOLATION LEVEL ${this.terms.isolationLevel}`];
  }

  private secure(token = ''): Statement {
    const timeoutMs = String(this.terms.timeoutMs + SERVER_TIMEOUT_MARGIN_MS);
    return [this.server.serverInfo.secureSql, timeoutMs, token && this.keyLock!.key!.lock, token];
  }

  private ended(): void {
    if (this.hasSessionState) this.forgetTransaction();
    else this.detach()?.release();
  }

  private detach(): Connection | undefined {
    const { lease } = this;
    if (lease && this.hasSessionState) lease.closeBecause ??= new Error('The session was changed');
    this.lease = undefined;
    this.forgetTransaction();
    return lease;
  }

  private forgetTransaction(): void {
    this.isOpen = false;
    this.prepended = [];
    if (this.keyLock) this.keyLock.isCovered = false;
  }
}
