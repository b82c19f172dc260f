import { Activity, deferred, ignore, LATE, within } from '../../core/async.js';
import { FairQueue } from '../../core/fair-queue.js';
import type { IsolationLevel } from '../../core/store.js';
import { Connection, watchClients } from './connection.js';
import type { Reply, Statement } from './pipeline.js';
import type { Database } from './pg.js';
import { allowPreparing } from './prepared.js';

/** With no connection for this long, and none of ours to come back, a request borrows one. */
const STARVED_AFTER_MS = 500;
const STILL_STARVED_AFTER_MS = 10;

const HOUSEKEEPING_TIMEOUT_MS = 30_000;

interface LeaseRequest {
  clientId: string | undefined;
  isolationLevel: IsolationLevel;
  timeoutMs: number;
  /** Its request holds a connection already, so it may take the one that is kept free. */
  isSecond: boolean;
}

export interface Lender {
  /** Whether connections go through a pooler, where `BEGIN` can wait for a server. */
  readonly isPooled: boolean;
  lend(): Promise<Connection | undefined>;
}

/** Leases connections of the app's own pool. One is left to other routes, and clients take turns. */
export class Pool {
  readonly size: number;
  private readonly leases = new Activity();
  private readonly waiting = new FairQueue<() => boolean>();
  private freePermits: number;
  private working = 0;
  private isStarved = false;

  constructor(readonly database: Database) {
    this.size = database.pool.options.max;
    this.freePermits = Math.max(1, this.size - 1);
  }

  /** For a request's transaction. */
  async lease(request: LeaseRequest, lender: Lender): Promise<Connection> {
    const { options } = this.database.pool;
    const timeoutMs = Math.min(request.timeoutMs, options.connectionTimeoutMillis || Infinity);
    const deadline = performance.now() + timeoutMs;
    if (!request.isSecond && this.freePermits > 0) this.freePermits--;
    else if (!request.isSecond) await this.waitForPermit(request.clientId, timeoutMs);
    // A function literal that is assigned straight to a property is allocated in V8's old space.
    const onReturn = (): void => {
      this.working--;
      if (!request.isSecond) this.returnPermit();
    };
    try {
      const { idleCount, waitingCount } = this.database.pool;
      const isAtHand = !lender.isPooled && !this.isStarved && idleCount > waitingCount;
      const connection = await (isAtHand
        ? this.connect()
        : this.connectOrBorrow(request, lender, deadline));
      if (!lender.isPooled) allowPreparing(connection.client);
      this.working++;
      connection.onReturn = onReturn;
      return connection;
    } catch (error) {
      if (!request.isSecond) this.returnPermit();
      throw error;
    }
  }

  /** Statements of ours on the primary, in a transaction of their own. */
  async sendAlone(...statements: Statement[]): Promise<Reply[]> {
    const connecting = this.connect();
    const connection = await within(HOUSEKEEPING_TIMEOUT_MS, connecting);
    if (connection === LATE) {
      connecting.then((late) => late.release(), ignore);
      throw noConnection();
    }
    try {
      const all: Statement[] = [
        ['BEGIN ISOLATION LEVEL READ COMMITTED'],
        ...statements,
        ['COMMIT'],
      ];
      const replies = await connection.sendWithin(HOUSEKEEPING_TIMEOUT_MS, all);
      connection.release();
      return replies.slice(1, -1);
    } catch (error) {
      await connection.rollBack();
      throw error;
    }
  }

  async connect(): Promise<Connection> {
    watchClients(this.database.pool);
    const [client, release] = await this.database.connect();
    this.leases.begin();
    return new Connection(client, (closeBecause) => {
      release(closeBecause);
      this.leases.end();
    });
  }

  idle(): Promise<void> {
    return this.leases.idle();
  }

  /**
   * Lock connections can pin all of a pooler's servers, and guards can hold all of the pool while
   * they wait for their own handlers. No connection would ever come free.
   */
  private async connectOrBorrow(
    request: LeaseRequest,
    lender: Lender,
    deadline: number,
  ): Promise<Connection> {
    const abandoned = lender.isPooled ? deferred() : undefined;
    const connecting = abandoned
      ? this.connectAndBegin(request, abandoned.promise)
      : this.connect();
    // A commit that fails on the lock connection costs every running key its lock.
    const mayBorrow = !lender.isPooled || request.isolationLevel !== 'SERIALIZABLE';
    let own: Connection | undefined;
    try {
      for (;;) {
        const remainingMs = deadline - performance.now();
        const pauseMs = this.isStarved ? STILL_STARVED_AFTER_MS : STARVED_AFTER_MS;
        const connection = await within(Math.max(0, Math.min(pauseMs, remainingMs)), connecting);
        if (connection !== LATE) {
          this.isStarved = false;
          return (own = connection);
        }
        if (remainingMs <= pauseMs) throw noConnection();
        if (this.working > 0 || !mayBorrow) continue;
        this.isStarved = true;
        this.working++;
        try {
          const loan = await lender.lend();
          if (loan) return loan;
        } catch {
          // A full server lets no spare in, but the pool may yet give a connection back.
          this.isStarved = false;
        } finally {
          this.working--;
        }
      }
    } finally {
      if (!own) abandoned?.resolve();
      if (!own) connecting.then((late) => late.hasBegun || late.release(), ignore);
    }
  }

  /** An abandoned `BEGIN` must not get a server later, when the process may be frozen. */
  private async connectAndBegin(
    { isolationLevel, timeoutMs }: LeaseRequest,
    abandoned: Promise<void>,
  ): Promise<Connection> {
    const connection = await this.connect();
    void abandoned.then(() => connection.destroy(noConnection()));
    try {
      await connection.sendWithin(timeoutMs, [[`BEGIN ISOLATION LEVEL ${isolationLevel}`]]);
    } catch (error) {
      connection.destroy(error as Error);
      throw error;
    }
    connection.hasBegun = true;
    return connection;
  }

  private waitForPermit(clientId: string | undefined, ms: number): Promise<void> {
    return new Promise((resolve, reject) => {
      let isWaiting = true;
      const timer = setTimeout(() => {
        isWaiting = false;
        reject(noConnection());
      }, ms);
      this.waiting.push(clientId, () => {
        clearTimeout(timer);
        resolve();
        return isWaiting;
      });
    });
  }

  private returnPermit(): void {
    while (!this.waiting.isEmpty) if (this.waiting.shift()!()) return;
    this.freePermits++;
  }
}

function noConnection(): Error {
  return new Error('No database connection became free in time');
}
