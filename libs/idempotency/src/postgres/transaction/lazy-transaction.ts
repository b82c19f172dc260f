import { ignore } from '../../core/async.js';
import { unavailable } from '../../core/exception.js';
import type { IsolationLevel } from '../../core/store.js';
import type { Hold } from '../locks/claim-queue.js';
import { FENCE, sqlState, STATEMENT_IS_GONE } from '../errors.js';
import { type Lease, ROLLBACK_PATIENCE_MS } from '../connection/connection.js';
import type { LockSession } from '../locks/lock-manager.js';
import { CHECK_DEFERRED, SERVER_TIMEOUT_MARGIN_MS } from '../locks/lock-statements.js';
import type { AppQuery, Packet, Reply, Statement } from '../connection/pipeline.js';
import type { Pool } from '../connection/pool.js';
import { rolledBack } from './stragglers.js';
import type { Survey } from '../connection/server-info.js';

/** How long a rollback waits for a statement that is running, before it closes the connection. */
const STRAGGLER_GRACE_MS = 250;

export interface Server {
  pool: Pool;
  locks: LockSession;
  survey: Survey;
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
export class Transaction {
  hold?: Hold;
  /** The connection holds a setting or a lock, so it is kept until `end` and then closed. */
  hasSessionState = false;
  private failure?: Error;
  private hasEnded = false;
  private lease?: Lease;
  private isOpen = false;
  private owed: Statement[] = [];
  private running?: Packet;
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
  owe(statement: Statement): void {
    this.owed.push(statement);
  }

  async connect(): Promise<void> {
    if (this.lost) throw this.lost;
    if (this.lease) return;
    const { isolationLevel, timeoutMs, isSecond } = this.terms;
    const clientId = this.hold?.key?.id.clientId;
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

  async run(theirs: AppQuery): Promise<unknown> {
    return (await this.exchange([], theirs)).result;
  }

  /** Commits the statements with what the transaction holds. Small ones need no transaction. */
  async commit(statements: Statement[], isSmall: boolean): Promise<void> {
    const { hold, server } = this;
    if (this.lost) throw this.lost;
    if (!this.isOpen && statements.length === 0) return this.rollBack();
    if (!this.lease && isSmall && hold && (await server.locks.send(hold, statements))) return;
    await this.connect();
    const lease = this.lease!;
    const checks = lease.isLoan ? [CHECK_DEFERRED] : [];
    try {
      const last = [...checks, server.survey.beforeCommit, ...statements, lease.ending('COMMIT')];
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
        await lease.sendWithin(ROLLBACK_PATIENCE_MS, [lease.ending('ROLLBACK')]).catch(ignore);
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
    theirs?: AppQuery,
    mayRetry = true,
  ): Promise<Packet & { result: unknown }> {
    if (!this.lease || this.lost) await this.connect();
    const [lease, hold, owed] = [this.lease!, this.hold, this.owed];
    const wasOpen = this.isOpen;
    const settings = wasOpen ? [] : this.settings();
    const ours = wasOpen ? [] : [this.begin(lease)];
    // On the very connection that holds the key's lock, it needs no proof.
    const needsProof = hold?.key && !hold.isCovered && hold.token !== lease.lentUnder;
    const proven = needsProof ? hold.token : undefined;
    const proofAt = proven ? ours.length : -1;
    if (proven || !wasOpen) ours.push(this.secure(proven));
    const prefixLength = ours.push(...settings, ...owed);
    const packet = { ours, theirs, replies: [] as Reply[], result: undefined as unknown };
    ours.push(...statements);
    this.running = packet;
    this.isOpen = true;
    this.owed = [];
    try {
      packet.result = await lease.exchange(packet);
      return packet;
    } catch (error) {
      const [state, failedAt] = [sqlState(error), packet.replies.length];
      if (this.lease !== lease || !state || failedAt >= prefixLength) throw error;
      const isUnproven = state === FENCE && failedAt === proofAt;
      if ((isUnproven || state === STATEMENT_IS_GONE) && !wasOpen && mayRetry) {
        await this.rollBack();
        if (isUnproven) await this.server.locks.reclaim(hold!, proven!).catch(ignore);
        this.owed = owed;
        return await this.exchange(statements, theirs, false);
      }
      const what = failedAt === proofAt ? "The key's lock was lost" : 'The transaction was lost';
      this.lose(unavailable(what, error));
      throw this.lost!;
    } finally {
      this.running = undefined;
      if (proven && this.lease === lease && packet.replies.length > proofAt) hold!.isCovered = true;
    }
  }

  private begin(lease: Lease): Statement {
    const verb = lease.hasBegun ? 'SET TRANSACTION' : 'BEGIN';
    lease.hasBegun = lease.isLoan;
    return [`${verb} ISOLATION LEVEL ${this.terms.isolationLevel}`];
  }

  private secure(token = ''): Statement {
    const timeoutMs = String(this.terms.timeoutMs + SERVER_TIMEOUT_MARGIN_MS);
    return [this.server.survey.secureSql, timeoutMs, token && this.hold!.key!.lock, token];
  }

  private ended(): void {
    if (this.hasSessionState) this.forgetTransaction();
    else this.detach()?.release();
  }

  private detach(): Lease | undefined {
    const { lease } = this;
    if (lease && this.hasSessionState) lease.closeBecause ??= new Error('The session was changed');
    this.lease = undefined;
    this.forgetTransaction();
    return lease;
  }

  private forgetTransaction(): void {
    this.isOpen = false;
    this.owed = [];
    if (this.hold) this.hold.isCovered = false;
  }
}
