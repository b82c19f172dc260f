import type { Readable } from 'node:stream';
import type { DataSource } from 'typeorm';
import { contained } from '../core/log.js';
import { leaveScopes } from '../core/scope.js';
import type { IsolationLevel } from '../core/store.js';
import type { PgClient, Query, Requests } from '../postgres/session.js';
import { streamRows } from './cursor.js';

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
  requests: Requests,
): typeof PostgresRunner {
  // One subscriber is the library's.
  const hasSubscribers = (): boolean => dataSource.subscribers.length > 1;

  return class extends Base {
    readonly session = requests.createSession();
    /** TypeORM's own flag: a real transaction on a pool connection. Its constructor sets it. */
    declare private ownsRealTransaction: boolean;
    private readonly isReader: boolean;
    private announcing = SETTLED;
    /** Its own connection may have a setting or a lock that the request's would lack. */
    private hasSessionState = false;
    /** Its latest statement outside a request. It is judged only if the runner is used again. */
    private unjudged?: string;

    constructor(driver: unknown, mode: unknown) {
      super(driver, mode === READER ? 'master' : mode);
      this.isReader = mode === READER;
    }

    /** True of a reader, so that plain repositories can take pessimistic locks. */
    get isTransactionActive(): boolean {
      return this.ownsRealTransaction || this.session.isInTransaction || this.isReader;
    }

    set isTransactionActive(active: boolean) {
      this.ownsRealTransaction = active;
    }

    // Neither this nor `release` is async: undecorated routes would pay for the extra promises.
    override connect(): Promise<PgClient> {
      if (this.session.hasOutlivedRequest) return this.resumeOnPool().then(() => this.connect());
      if (!this.joins()) return super.connect();
      const send = this.session.join((query, values) => this.sendOnPool(query, values));
      const query: Query = (query, values) => {
        const isCustom = (query as { submit?: unknown }).submit || typeof values === 'function';
        if (isCustom) throw cannotJoin(requests, 'handed pg a callback or a custom query');
        return send(query, values);
      };
      const { escapeLiteral, escapeIdentifier } = this.driver.postgres;
      return Promise.resolve({ query, escapeLiteral, escapeIdentifier } as unknown as PgClient);
    }

    override query(...args: Parameters<PostgresRunner['query']>): Promise<unknown> {
      if (!this.ownsRealTransaction && !this.session.isInRequest) this.judge(args[0]);
      return super.query(...args);
    }

    override async stream(...args: Parameters<PostgresRunner['stream']>): Promise<Readable> {
      if (!this.joins()) return super.stream(...args);
      const [sql, values, onEnd, onError] = args;
      const rows = await streamRows((...statement) => this.query(...statement), sql, values);
      if (onEnd) rows.on('end', onEnd);
      if (onError) rows.on('error', onError);
      return rows;
    }

    override async startTransaction(isolationLevel?: IsolationLevel): Promise<void> {
      const isInner = this.joins() && (await this.session.begin(isolationLevel));
      if (!isInner) return super.startTransaction(isolationLevel);
      if (!hasSubscribers()) return;
      await this.broadcaster.broadcast('BeforeTransactionStart');
      await this.broadcaster.broadcast('AfterTransactionStart');
    }

    override async commitTransaction(): Promise<void> {
      if (!this.session.isInTransaction) return super.commitTransaction();
      if (!hasSubscribers()) return this.session.commit();
      await this.broadcaster.broadcast('BeforeTransactionCommit');
      const { data } = this;
      await this.session.commit((committed) => this.announceEnd(committed, data));
    }

    override async rollbackTransaction(): Promise<void> {
      if (!this.session.isInTransaction) return super.rollbackTransaction();
      if (!hasSubscribers()) return void (await this.session.rollback());
      const before = (): Promise<void> => this.broadcaster.broadcast('BeforeTransactionRollback');
      if (await this.session.rollback(before))
        await this.broadcaster.broadcast('AfterTransactionRollback');
    }

    override release(): Promise<void> {
      return this.session.release()?.then(() => super.release()) ?? super.release();
    }

    /** Whether its next statement goes to a request. If so, it keeps no connection of its own. */
    private joins(): boolean {
      if (this.databaseConnectionPromise && requests.current) this.leaveOwnConnection();
      return this.session.isInRequest;
    }

    /** Most runners send one statement, and so never pay for a look at its text. */
    private judge(next?: string): void {
      this.hasSessionState ||= !!this.unjudged && requests.mayChangeSession(this.unjudged);
      this.unjudged = next;
    }

    /** A guard's runner gives its connection back, or a pool of them would wait for each other. */
    private leaveOwnConnection(): void {
      if (this.ownsRealTransaction)
        throw cannotJoin(requests, 'opened its transaction before the request');
      // Without its tenant's search_path or role, a statement could reach another tenant's rows.
      this.judge();
      if (this.hasSessionState)
        throw cannotJoin(requests, 'changed its session before the request');
      if (!this.databaseConnection || this.isReleased) return;
      void super.release();
      this.isReleased = false;
      this.databaseConnection = this.databaseConnectionPromise = undefined;
    }

    private async sendOnPool(query: unknown, values: unknown): Promise<unknown> {
      if (this.session.isInTransaction) await this.resumeOnPool();
      return (await super.connect()).query(query, values);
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
      for (let open = this.session.leaveRequest(); open > 0; open--) await super.startTransaction();
    }
  };
}

export function cannotJoin(requests: Requests, why: string): Error {
  const error = new Error(
    `A query runner that ${why} cannot join the request's transaction, ` +
      'which has a connection of its own. Make and set up the runner in the handler or an interceptor. ' +
      'In a test that is wrapped in a transaction, use MemoryStore.',
  );
  return requests.markRollbackOnly(error);
}
