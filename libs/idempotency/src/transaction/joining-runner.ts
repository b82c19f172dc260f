import { Readable } from 'node:stream';
import type { DataSource, QueryRunner } from 'typeorm';
import type { IsolationLevel } from '../core/store.js';
import type { Frame, Member } from './frame.js';
import type { PgClient } from './pg.js';
import type { RequestTransaction } from './request-transaction.js';
import { changesSession, maySetRole, sqlKind } from './sql-kind.js';

/** TypeORM's `PostgresQueryRunner`, which it does not export. */
export declare class PostgresRunner {
  constructor(driver: unknown, mode: unknown);
  readonly broadcaster: { broadcast(event: string): Promise<void> };
  isReleased: boolean;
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

export interface JoiningRunner extends PostgresRunner, Member {
  /** Read once by the next `startTransaction()`. */
  nextIsScoped: boolean;
  readonly ownFrame: Frame | undefined;
  readonly manager: QueryRunner['manager'];
}

export interface Surroundings {
  dataSource: DataSource;
  /** The frame that the calling code belongs to, if its request still matters. */
  currentFrame(): Frame | undefined;
  /** Claims the key of an upload that is still being read, if the calling code belongs to one. */
  claimEarly(): Promise<unknown> | undefined;
}

const ROWS_PER_FETCH = 100;
let cursorCount = 0;

/**
 * Each caller keeps a runner of its own, as TypeORM expects, and the runner chooses its connection
 * anew for every statement: the request's, inside a request; otherwise one from the pool.
 */
export function joiningRunnerClass(
  Base: typeof PostgresRunner,
  surroundings: Surroundings,
): new (driver: unknown, mode: unknown) => JoiningRunner {
  // One subscriber is the library's.
  const hasSubscribers = (): boolean => surroundings.dataSource.subscribers.length > 1;

  return class extends Base implements JoiningRunner {
    nextIsScoped = false;
    declare readonly manager: QueryRunner['manager'];
    /** TypeORM's own flag: a real transaction on a pool connection. Its constructor sets it. */
    declare private ownsRealTransaction: boolean;
    private frames: Frame[] = [];
    /** The request that took this runner's last write made outside any transaction of its own. */
    private wroteIn?: RequestTransaction;
    private enrolledIn?: RequestTransaction;
    private savesIn?: RequestTransaction;
    /** Its own connection has a setting or a lock that the request's would lack. */
    private hasSessionState = false;

    /** True inside a request, so `save()` needs no savepoint and pessimistic locks are allowed. */
    get isTransactionActive(): boolean {
      if (this.ownsRealTransaction || this.frames.length > 0) return true;
      const transaction = surroundings.currentFrame()?.transaction;
      if (transaction?.state !== 'open') return false;
      (this.savesIn = transaction).savers.add(this);
      return true;
    }

    set isTransactionActive(active: boolean) {
      this.ownsRealTransaction = active;
    }

    get ownFrame(): Frame | undefined {
      return this.frames.at(-1);
    }

    /** Subscribers may query through the runner, which its caller has released long since. */
    async announce(event: string, when: string): Promise<void> {
      const revived = this.isReleased && !this.databaseConnectionPromise;
      if (revived) this.isReleased = false;
      try {
        await this.broadcaster.broadcast(`${when}Transaction${event}`);
      } finally {
        if (revived) await super.release();
      }
    }

    // Neither this nor `release` is async: undecorated routes would pay for the extra promises.
    override connect(): Promise<PgClient> {
      if (this.ownFrame?.transaction.isOver) return this.resumeOnPool().then(() => this.connect());
      const base = this.baseFrame();
      if (!base) return super.connect();
      const query = (query: unknown, values?: unknown): unknown => this.send(base, query, values);
      const get = (client: PgClient, name: keyof PgClient): unknown =>
        name === 'query' ? query : Reflect.get(client, name);
      return Promise.resolve(new Proxy(base.transaction.lease.client, { get }));
    }

    override query(...args: Parameters<PostgresRunner['query']>): Promise<unknown> {
      this.hasSessionState ||= !surroundings.currentFrame() && changesSession(args[0]);
      return super.query(...args);
    }

    override async startTransaction(isolationLevel?: IsolationLevel): Promise<void> {
      const kind = this.nextIsScoped ? 'scoped' : 'manual';
      this.nextIsScoped = false;
      const claiming = surroundings.claimEarly();
      if (claiming) await claiming;
      const onPool = (): Promise<void> => super.startTransaction(isolationLevel);
      const base = this.baseFrame();
      if (!base) return onPool();

      const { transaction } = base;
      transaction.assertIsolation(isolationLevel);
      const open = async (): Promise<void> => {
        const frame = await transaction.open(kind, this);
        this.frames.push(frame);
        if (hasSubscribers()) await this.enrol(frame);
      };
      await transaction.inTurn(base, 'write', open, onPool);
    }

    override async commitTransaction(): Promise<void> {
      const frame = this.ownFrame;
      if (!frame) return this.baseFrame() ? undefined : super.commitTransaction();
      await frame.transaction.release(frame);
      this.forget(frame);
    }

    override async rollbackTransaction(): Promise<void> {
      const frame = this.ownFrame;
      if (frame) {
        this.forget(frame);
        if (frame.transaction.state === 'committed') throw cannotRollBack('the answer was sent');
        await this.announce('Rollback', 'Before');
        return frame.transaction.rollBack(frame);
      }
      const transaction = this.baseFrame()?.transaction;
      if (!transaction) return super.rollbackTransaction();
      // Code that skipped startTransaction() on seeing isTransactionActive.
      if (this.wroteIn === transaction)
        throw transaction.condemn(cannotRollBack('none was started'));
    }

    override release(): Promise<void> {
      this.savesIn?.savers.delete(this);
      const [forgotten] = this.frames;
      if (forgotten?.state !== 'open') return super.release();
      forgotten.transaction.condemn(new Error('A query runner was released in mid-transaction.'));
      return forgotten.transaction.rollBack(forgotten).then(() => super.release());
    }

    /** An SQL cursor: pg-query-stream would block the shared connection until its last row. */
    override async stream(...args: Parameters<PostgresRunner['stream']>): Promise<Readable> {
      if (!this.baseFrame()) return super.stream(...args);
      const [sql, values, onEnd, onError] = args;
      const cursor = `idempotency_cursor_${++cursorCount}`;
      await this.query(`DECLARE ${cursor} NO SCROLL CURSOR FOR ${sql}`, values);
      const rows = Readable.from(this.fetchAll(cursor));
      if (onEnd) rows.on('end', onEnd);
      if (onError) rows.on('error', onError);
      return rows;
    }

    private async *fetchAll(cursor: string): AsyncGenerator<unknown> {
      let rows: unknown[];
      do {
        rows = (await this.query(`FETCH ${ROWS_PER_FETCH} FROM ${cursor}`)) as unknown[];
        yield* rows;
      } while (rows.length === ROWS_PER_FETCH);
      await this.query(`CLOSE ${cursor}`);
    }

    /** The innermost frame that this runner's next statement is known to belong to. */
    private baseFrame(): Frame | undefined {
      const current = surroundings.currentFrame();
      if (this.ownsRealTransaction && current) {
        throw current.transaction.condemn(cannotJoin('opened its transaction before the request'));
      }
      if (this.hasSessionState && current) {
        // Without its tenant's search_path or role, a statement could reach another tenant's rows.
        throw current.transaction.condemn(cannotJoin('changed its session before the request'));
      }
      const own = this.ownFrame;
      if (!own || own.transaction !== current?.transaction) return own ?? current;
      const isParallelSibling = current.owner === this && own.kind === 'scoped';
      return isParallelSibling || current.live.depth > own.depth ? current : own;
    }

    private send(base: Frame, query: unknown, values: unknown): unknown {
      const { transaction } = base;
      const { text: sql = query as string, submit } = query as { text?: string; submit?: unknown };
      if (submit || typeof values === 'function') {
        throw transaction.condemn(cannotJoin('handed pg a callback or a custom query'));
      }
      const { ownFrame } = this;
      const attempt = { runner: this, ownFrame, base, kind: sqlKind(sql), sql, values };
      const inRequest = async (top: Frame): Promise<unknown> => {
        if (attempt.kind === 'write' && !this.ownFrame) {
          this.wroteIn = transaction;
          // Stands in for the transaction that save() would have announced.
          if (this.enrolledIn !== transaction && hasSubscribers()) {
            await this.enrol(top);
            return this.send(base, query, values);
          }
        }
        const defect = transaction.guard.admit(top, attempt);
        if (defect) throw transaction.condemn(defect);
        transaction.mayHaveSetRole ||= maySetRole(sql);
        transaction.lease.hasSessionState ||= changesSession(sql);
        return transaction.queue.push(() => transaction.lease.client.query(query, values));
      };
      const onPool = async (): Promise<unknown> => (await this.connect()).query(query, values);
      return transaction.inTurn(base, attempt.kind, inRequest, onPool, this);
    }

    private async enrol(frame: Frame): Promise<void> {
      this.enrolledIn = frame.transaction;
      frame.members.add(this);
      await this.announce('Start', 'Before');
      await this.announce('Start', 'After');
    }

    private forget(frame: Frame): void {
      this.frames = this.frames.filter((other) => other !== frame);
    }

    /** The request was committed under this runner's open transaction; the rest gets a real one. */
    private async resumeOnPool(): Promise<void> {
      const frames = this.frames.splice(0);
      for (let open = 0; open < frames.length; open++) await super.startTransaction();
    }
  };
}

export function cannotJoin(why: string): Error {
  return new Error(
    `A query runner that ${why} cannot join the request's transaction, ` +
      'which has a connection of its own. Make and set up the runner in the handler or an interceptor.',
  );
}

function cannotRollBack(why: string): Error {
  return new Error(`The inner transaction cannot be rolled back: ${why}.`);
}
