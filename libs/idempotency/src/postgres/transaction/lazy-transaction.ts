import { ignore, LATE, within } from '../../core/async.js';
import { unavailable } from '../../core/exception.js';
import type { Setting } from '../../core/unit-of-work.js';
import { type Connection, ROLLBACK_TIMEOUT_MS } from '../connection/connection.js';
import type { AppQuery, Pipeline, Reply, Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';
import { FENCE, sqlState, STATEMENT_IS_GONE } from '../errors.js';
import type { KeyLock } from '../locks/claim-queue.js';
import { CHECK_DEFERRED, SERVER_TIMEOUT_MARGIN_MS } from '../locks/lock-statements.js';
import type { StoreContext } from '../store-context.js';
import { type CommitState, rolledBack } from './commit-state.js';
import type { Frame } from './frame.js';
import type { TransactionHooks } from './hooks.js';
import { SerialQueue } from '../../core/serial-queue.js';
import { beginOn, settingStatements, type TransactionTerms } from './terms.js';

/** How long a rollback waits for a statement that is running, before it goes on without it. */
const ROLLBACK_GRACE_MS = 250;

const READ_ONLY: Statement = [prepared("SELECT set_config('transaction_read_only', 'on', true)")];

/** The transaction has gone on without this statement, which is left to end on its old connection. */
export class Abandoned extends Error {
  constructor(readonly result: Promise<unknown>) {
    super();
  }
}

type Answered = Pipeline & { result?: unknown };

/**
 * A request's connection and its transaction, both taken at the first statement and given back at
 * the end. The next statement begins anew. All use of it goes through its queue.
 */
export class LazyTransaction extends SerialQueue {
  private lock?: KeyLock;
  private deadline: number;
  private hasEnded = false;
  private connection?: Connection;
  private isOpen = false;
  private prepended: Statement[] = [];
  /** The app's statement that is on its way, and what gives up waiting for it. */
  private running?: { result: Promise<unknown>; reject: (error: Abandoned) => void };

  constructor(
    private readonly store: StoreContext,
    private readonly terms: TransactionTerms,
    private readonly state: CommitState,
    private readonly hooks: TransactionHooks,
  ) {
    super();
    this.deadline = performance.now() + terms.timeoutMs;
  }

  get keyLock(): KeyLock | undefined {
    return this.lock;
  }

  get hasBegun(): boolean {
    return this.isOpen;
  }

  get isConnected(): boolean {
    return !!this.connection;
  }

  /** Any connection would do as well as its own. */
  get isPristine(): boolean {
    return !this.isOpen && this.terms.purpose !== 'outside' && this.settings().length === 0;
  }

  /** From now on, each transaction begins by proving that the key is still locked. */
  runUnder(keyLock: KeyLock): void {
    this.lock = keyLock;
    this.deadline = performance.now() + keyLock.timeoutMs;
  }

  settings(caller?: Frame): readonly Setting[] {
    const own = this.hooks.session?.settings(caller);
    return own ? [...this.terms.settings, ...own] : this.terms.settings;
  }

  /** Sends it ahead of the next statement, in the same round trip. */
  prepend(statement: Statement): void {
    this.prepended.push(statement);
  }

  async connect(): Promise<void> {
    this.assertUsable();
    if (this.connection) return;
    const { isolationLevel, timeoutMs, isSecond } = this.terms;
    const request = {
      clientId: this.lock?.key?.id.clientId,
      isolationLevel,
      isSecond,
      timeoutMs,
    };
    try {
      this.connection = await this.store.pool.lease(request, this.store.locks);
    } catch (error) {
      throw unavailable('The request got no database connection', error);
    }
    this.connection.onLost = this.onLost.bind(this, this.connection);
    if (this.hasEnded || this.state.lostBecause) await this.rollBack();
    this.assertUsable();
  }

  async send(statements: Statement[]): Promise<Reply[]> {
    const { replies } = await this.exchange(statements);
    return replies.slice(replies.length - statements.length);
  }

  async run(app: AppQuery): Promise<unknown> {
    return (await this.exchange([], app)).result;
  }

  /** Before the transaction has begun: holds a connection for this round trip only, and cannot write. */
  async readAlone(internal: Statement[], app?: AppQuery): Promise<Answered> {
    await this.connect();
    const pipeline: Answered = { internal: [READ_ONLY, ...internal], app, replies: [] };
    try {
      pipeline.result = await this.transmit(this.connection!, pipeline);
      pipeline.replies.shift();
      return pipeline;
    } finally {
      await this.rollBack();
    }
  }

  /** Commits the statements with what the transaction holds. Small ones need no transaction. */
  async commit(statements: Statement[], isSmall: boolean): Promise<void> {
    const { lock, store } = this;
    this.assertUsable();
    if (!this.isOpen && statements.length === 0) return this.rollBack();
    if (!this.connection && isSmall && lock && (await store.locks.send(lock, statements))) return;
    if (!this.connection) await this.connect();
    const connection = this.connection!;
    const checks = connection.isLoan ? [CHECK_DEFERRED] : [];
    try {
      const last = [
        ...checks,
        store.serverInfo.beforeCommit,
        ...statements,
        connection.ending('COMMIT'),
      ];
      const { replies } = await this.exchange(last);
      if (replies.at(-1)!.command !== 'COMMIT') throw rolledBack('The commit');
    } catch (error) {
      await this.rollBack();
      throw error;
    }
    this.forgetTransaction();
    if (this.hooks.session?.mayHaveChanged) await this.releaseIfUnchanged();
    else this.detach()?.release();
  }

  /** Never rejects: a connection that cannot roll back is closed. */
  async rollBack(): Promise<void> {
    const { connection } = this;
    const mustRollBack = this.isOpen || connection?.hasBegun;
    if (connection && this.hooks.session?.mayHaveChanged && !this.hasEnded) {
      this.forgetTransaction();
      return this.releaseIfUnchanged(mustRollBack ? [connection.ending('ROLLBACK')] : []);
    }
    this.detach();
    if (mustRollBack) await connection?.rollBack();
    else connection?.release();
  }

  /** Goes on without the statement that is running, if it takes long. The next one begins anew. */
  abandonSoon(): void {
    const { running } = this;
    if (!running) return;
    setTimeout(() => this.running === running && this.abandon(), ROLLBACK_GRACE_MS).unref();
  }

  /** Gives up for good. */
  async end(): Promise<void> {
    this.hasEnded = true;
    if (!this.connection) return;
    if (this.running) this.abandon();
    else if (this.isBusy) this.detach()!.destroy(rolledBack());
    else await this.rollBack();
  }

  lose(error: Error): void {
    this.state.lose(error);
    this.detach()?.destroy(error);
  }

  private onLost(connection: Connection, error: Error): void {
    if (this.connection === connection) this.lose(unavailable('The transaction was lost', error));
  }

  private assertUsable(): void {
    if (this.state.lostBecause) throw this.state.lostBecause;
    if (this.hasEnded) throw rolledBack();
  }

  private async exchange(
    statements: Statement[],
    app?: AppQuery,
    mayRetry = true,
  ): Promise<Answered> {
    if (!this.connection) await this.connect();
    const { lock, prepended, isOpen: wasOpen } = this;
    const connection = this.connection!;
    const settings = wasOpen ? [] : settingStatements(this.terms, this.settings());
    const internal = wasOpen ? [] : [beginOn(connection, this.terms)];
    // On the very connection that holds the key's lock, it needs no proof.
    const needsProof = lock?.key && !lock.isCovered && lock.token !== connection.lentUnder;
    const proven = needsProof ? lock.token : undefined;
    const proofAt = proven ? internal.length : -1;
    if (proven || !wasOpen) internal.push(this.secure(proven));
    const prefixLength = internal.push(...settings, ...prepended);
    const pipeline: Answered = { internal, app, replies: [], result: undefined };
    internal.push(...statements);
    this.isOpen = true;
    this.prepended = [];
    try {
      pipeline.result = await this.transmit(connection, pipeline);
      return pipeline;
    } catch (error) {
      const [state, failedAt] = [sqlState(error), pipeline.replies.length];
      if (this.connection !== connection || !state || failedAt >= prefixLength) throw error;
      const isUnproven = state === FENCE && failedAt === proofAt;
      if ((isUnproven || state === STATEMENT_IS_GONE) && !wasOpen && mayRetry) {
        await this.rollBack();
        if (isUnproven) await this.store.locks.reclaim(lock!, proven!).catch(ignore);
        this.prepended = prepended;
        return await this.exchange(statements, app, false);
      }
      const what = failedAt === proofAt ? "The key's lock was lost" : 'The transaction was lost';
      this.lose(unavailable(what, error));
      throw this.state.lostBecause!;
    } finally {
      if (proven && this.connection === connection && pipeline.replies.length > proofAt)
        lock!.isCovered = true;
    }
  }

  private async transmit(connection: Connection, pipeline: Pipeline): Promise<unknown> {
    const result = connection.exchange(pipeline);
    try {
      if (!pipeline.app) return await result;
      return await new Promise((resolve, reject) => {
        this.running = { result, reject };
        result.then(resolve, reject);
      });
    } finally {
      this.running = undefined;
    }
  }

  /** Closing the connection would reject the statement, so that waits until `timeoutMs` is over. */
  private abandon(): void {
    const { result, reject } = this.running!;
    const connection = this.detach();
    if (!connection) return;
    const remainingMs = connection.isLoan ? 0 : this.deadline - performance.now();
    reject(new Abandoned(result));
    if (remainingMs < 1) return connection.destroy(rolledBack());
    void within(remainingMs, result.catch(ignore)).then((end) =>
      end === LATE ? connection.destroy(rolledBack()) : connection.rollBack(),
    );
  }

  private secure(token = ''): Statement {
    const timeoutMs = String(this.terms.timeoutMs + SERVER_TIMEOUT_MARGIN_MS);
    return [this.store.serverInfo.secureSql, timeoutMs, token && this.lock!.key!.lock, token];
  }

  /** A connection that holds a setting or a lock stays with the request, and is closed at its end. */
  private async releaseIfUnchanged(first: Statement[] = []): Promise<void> {
    const { connection } = this;
    if (!connection) return;
    connection.hasBegun = connection.isLoan;
    const ask = (check: Statement): Promise<Reply[]> =>
      connection.sendWithin(ROLLBACK_TIMEOUT_MS, [...first, check]);
    try {
      if (!(await this.hooks.session!.hasChanged(ask))) this.detach()?.release();
    } catch (error) {
      this.lose(unavailable('The connection was lost', error));
    }
  }

  private detach(): Connection | undefined {
    const { connection } = this;
    if (connection && this.hooks.session?.mayHaveChanged)
      connection.closeBecause ??= new Error('The session was changed');
    this.connection = undefined;
    this.forgetTransaction();
    return connection;
  }

  private forgetTransaction(): void {
    if (this.isOpen) this.hooks.onTransactionEnd();
    this.isOpen = false;
    this.prepended = [];
    if (this.lock) this.lock.isCovered = false;
  }
}
