import type { Readable } from 'node:stream';
import type { DataSource } from 'typeorm';
import { contained } from '../core/log.js';
import { leaveScopes } from '../core/scope.js';
import type { IsolationLevel } from '../core/store.js';
import type { Frame } from '../postgres/transaction/frame.js';
import { SessionState } from '../postgres/safety-nets/session-state.js';
import type { PgClient } from '../postgres/connection/pg.js';
import { TransactionContext } from '../postgres/transaction/transaction-context.js';
import { sqlKind } from '../postgres/safety-nets/sql-kind.js';
import { inFailedTransaction } from '../postgres/transaction/statement-runner.js';
import type { StoreContext } from '../postgres/transaction/request-transaction.js';
import { streamRows } from './cursor.js';
import { Enclosure } from './inner-transactions.js';

/** TypeORM's `PostgresQueryRunner`, which it does not export. */
export declare class PostgresRunner {
  constructor(driver: unknown, mode: unknown);
  readonly driver: { postgres: Record<'escapeLiteral' | 'escapeIdentifier', unknown> };
  readonly broadcaster: { broadcast(event: string): Promise<void> };
  data: object;
  isReleased: boolean;
  databaseConnection?: PgClient;
  databaseConnectionPromise?: Promise<PgClient>;
  connect(): Promise<PgClient>;
  release(): Promise<void>;
  query(sql: string, values?: unknown[], structured?: boolean): Promise<unknown>;
  stream(
    sql: string,
    values?: unknown[],
    onEnd?: () => void,
    onError?: () => void,
  ): Promise<Readable>;
  startTransaction(isolationLevel?: IsolationLevel): Promise<void>;
  commitTransaction(): Promise<void>;
  rollbackTransaction(): Promise<void>;
}

/** The mode of a runner that a query builder makes inside a request, for one read. */
export const READER: string = 'request';

const SETTLED = Promise.resolve();

/**
 * Each caller keeps a runner of its own, as TypeORM expects, and the runner chooses its connection
 * anew for every statement: the request's, inside a request; otherwise one from the pool.
 */
export function joiningRunnerClass(
  Base: typeof PostgresRunner,
  dataSource: DataSource,
  shared: StoreContext,
): typeof PostgresRunner {
  // One subscriber is the library's.
  const hasSubscribers = (): boolean => dataSource.subscribers.length > 1;

  return class extends Base {
    /** TypeORM's own flag: a real transaction on a pool connection. Its constructor sets it. */
    declare private ownsRealTransaction: boolean;
    /** Its inner transactions, outermost first. */
    private readonly begun: TransactionContext[] = [];
    private readonly isReader: boolean;
    private announcing = SETTLED;
    /** Its own connection may have a setting or a lock that the request's would lack. */
    private hasSessionState = false;

    constructor(driver: unknown, mode: unknown) {
      super(driver, mode === READER ? 'master' : mode);
      this.isReader = mode === READER;
    }

    /** True of a reader, so that plain repositories can take pessimistic locks. */
    get isTransactionActive(): boolean {
      return this.ownsRealTransaction || this.begun.length > 0 || this.isReader;
    }

    set isTransactionActive(active: boolean) {
      this.ownsRealTransaction = active;
    }

    // Neither this nor `release` is async: undecorated routes would pay for the extra promises.
    override connect(): Promise<PgClient> {
      if (this.begun[0]?.frame.state === 'released')
        return this.resumeOnPool().then(() => this.connect());
      const place = this.place();
      if (!place) return super.connect();
      const { escapeLiteral, escapeIdentifier } = this.driver.postgres;
      const query = (query: unknown, values?: unknown): unknown => this.send(place, query, values);
      return Promise.resolve({ query, escapeLiteral, escapeIdentifier } as unknown as PgClient);
    }

    override query(...args: Parameters<PostgresRunner['query']>): Promise<unknown> {
      if (!this.hasSessionState && !this.ownsRealTransaction && SessionState.mayConcern(args[0])) {
        this.hasSessionState = this.begun.length === 0 && !TransactionContext.current(shared);
      }
      return super.query(...args);
    }

    override async stream(...args: Parameters<PostgresRunner['stream']>): Promise<Readable> {
      if (!this.place()) return super.stream(...args);
      const [sql, values, onEnd, onError] = args;
      const rows = await streamRows((...statement) => this.query(...statement), sql, values);
      if (onEnd) rows.on('end', onEnd);
      if (onError) rows.on('error', onError);
      return rows;
    }

    override async startTransaction(isolationLevel?: IsolationLevel): Promise<void> {
      const place = this.place();
      if (!place) return super.startTransaction(isolationLevel);
      const { workspace } = place;
      const current = TransactionContext.current(shared);
      const isEnclosed =
        current instanceof Enclosure && current.runner === this && !current.hasBegun;
      const enclosure = isEnclosed ? current : undefined;
      if (enclosure) enclosure.hasBegun = true;
      if (this.ownPlace()?.frame.isAborted) throw inFailedTransaction();
      workspace.assertIsolation(isolationLevel);
      const frame = await workspace.open(place.frame, enclosure?.kind ?? 'manual', this);
      if (!frame) return super.startTransaction(isolationLevel);
      if (enclosure) enclosure.frame = frame;
      this.begun.push(enclosure ?? new TransactionContext(workspace, frame));
      if (!hasSubscribers()) return;
      await this.broadcaster.broadcast('BeforeTransactionStart');
      await this.broadcaster.broadcast('AfterTransactionStart');
    }

    override async commitTransaction(): Promise<void> {
      const own = this.ownPlace();
      if (!own) return super.commitTransaction();
      const { workspace, frame } = own;
      if (hasSubscribers()) await this.broadcaster.broadcast('BeforeTransactionCommit');
      await workspace.release(frame);
      this.forget(own);
      if (!hasSubscribers()) return;
      const { data } = this;
      const announce = (committed: boolean): void => this.announceEnd(committed, data);
      if (frame.state === 'undone') announce(false);
      else workspace.onEnd(frame, announce);
    }

    override async rollbackTransaction(): Promise<void> {
      const own = this.ownPlace();
      if (!own) return super.rollbackTransaction();
      // TypeORM also rolls back when a start has failed, which must not end the transaction around it.
      const current = TransactionContext.current(shared);
      if (current instanceof Enclosure && current.runner === this && !this.begun.includes(current))
        return;
      const { workspace, frame } = own;
      try {
        if (frame.state === 'released') {
          throw new Error('The inner transaction cannot be rolled back: the answer was sent.');
        }
        if (hasSubscribers()) await this.broadcaster.broadcast('BeforeTransactionRollback');
      } finally {
        this.forget(own);
        await workspace.undo(frame);
      }
      if (hasSubscribers()) await this.broadcaster.broadcast('AfterTransactionRollback');
    }

    override release(): Promise<void> {
      const forgotten = this.begun.at(0);
      if (forgotten?.frame.state !== 'open') return super.release();
      const { workspace, frame } = forgotten;
      workspace.statements.markRollbackOnly(
        new Error('A query runner was released in mid-transaction.'),
      );
      return workspace.undo(frame).then(() => super.release());
    }

    /** The innermost transaction of this runner that the calling code can mean. */
    private ownPlace(): TransactionContext | undefined {
      if (this.begun.length < 2) return this.begun.at(0);
      // Parallel transaction() calls on one manager share the runner, and only the scope parts them.
      const depth = TransactionContext.current(shared)?.frame.depth ?? Infinity;
      const isMeant = (own: TransactionContext): boolean =>
        !(own instanceof Enclosure) || own.frame.depth <= depth;
      return this.begun.findLast(isMeant) ?? this.begun[0];
    }

    /** Where this runner's next statement is known to belong. */
    private place(): TransactionContext | undefined {
      const [current, own] = [TransactionContext.current(shared), this.ownPlace()];
      if (current && this.databaseConnectionPromise) this.leaveOwnConnection(current);
      if (!own || own.workspace !== current?.workspace) return own ?? current;
      return current.frame.depth > own.frame.depth ? current : own;
    }

    /** A guard's runner gives its connection back, or a pool of them would wait for each other. */
    private leaveOwnConnection(place: TransactionContext): void {
      if (this.ownsRealTransaction)
        throw cannotJoin(place, 'opened its transaction before the request');
      // Without its tenant's search_path or role, a statement could reach another tenant's rows.
      if (this.hasSessionState) throw cannotJoin(place, 'changed its session before the request');
      if (!this.databaseConnection || this.isReleased) return;
      void super.release();
      this.isReleased = false;
      this.databaseConnection = this.databaseConnectionPromise = undefined;
    }

    private send(place: TransactionContext, query: unknown, values: unknown): unknown {
      const { text: sql = query as string, submit } = query as { text?: string; submit?: unknown };
      if (submit || typeof values === 'function') {
        throw cannotJoin(place, 'handed pg a callback or a custom query');
      }
      const own: Frame | undefined = this.ownPlace()?.frame;
      const statement = { query, values, sql, kind: sqlKind(sql), sender: this, own };
      return place.workspace
        .run(place.frame, statement)
        .then((result) => result ?? this.sendOnPool(query, values));
    }

    private async sendOnPool(query: unknown, values: unknown): Promise<unknown> {
      if (this.begun.length > 0) await this.resumeOnPool();
      return (await super.connect()).query(query, values);
    }

    private forget(own: TransactionContext): void {
      if (this.begun.includes(own)) this.begun.splice(this.begun.indexOf(own), 1);
    }

    /** Subscribers get the runner as it was at its commit, though it has been released long since. */
    private announceEnd(committed: boolean, data: object): void {
      const event = `AfterTransaction${committed ? 'Commit' : 'Rollback'}`;
      const announce = async (): Promise<void> => {
        const [wasReleased, laterData] = [this.isReleased, this.data];
        if (wasReleased) this.databaseConnection = this.databaseConnectionPromise = undefined;
        [this.isReleased, this.data] = [false, data];
        try {
          await this.broadcaster.broadcast(event);
        } finally {
          this.data = laterData;
          if (wasReleased) await super.release();
        }
      };
      this.announcing = leaveScopes(() =>
        this.announcing.then(() => contained(`An ${event} subscriber`, announce)),
      );
    }

    /** The request was committed under this runner's open transaction; the rest gets a real one. */
    private async resumeOnPool(): Promise<void> {
      const { length } = this.begun.splice(0);
      for (let open = 0; open < length; open++) await super.startTransaction();
    }
  };
}

export function cannotJoin({ workspace }: TransactionContext, why: string): Error {
  const error = new Error(
    `A query runner that ${why} cannot join the request's transaction, ` +
      'which has a connection of its own. Make and set up the runner in the handler or an interceptor.',
  );
  return workspace.statements.markRollbackOnly(error);
}
