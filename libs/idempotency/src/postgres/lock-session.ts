import { type Deferred, deferred, ignore } from '../core/async.js';
import { FairQueue } from '../core/fair-queue.js';
import { leaveScopes } from '../core/scope.js';
import type { RecordId } from '../core/store.js';
import { isPassing, sqlState } from './faults.js';
import { type KeyTable, type Lookup, readLookups } from './key-table.js';
import type { Lease } from './lease.js';
import { BatchError, LockConnection, type LockOwner } from './lock-connection.js';
import { tryKeys, unlockKeys } from './lock-statements.js';
import type { Reply, Statement } from './packet.js';
import type { PgPool } from './pg.js';
import type { Lender } from './pool.js';
import type { Survey } from './survey.js';

const MAX_BATCH = 100;

/** How long an unlock that nobody waits for may wait for a batch to ride in. */
const LINGER_MS = 10;

/** The right to run one key. A request without a key has one too, which locks nothing. */
export interface Hold {
  readonly key?: { id: RecordId; lock: string };
  readonly timeoutMs: number;
  /** The session under which the key was last locked. */
  token?: string;
  /** The request's own transaction holds the lock too. */
  isCovered: boolean;
  isReleased: boolean;
}

export interface Claimed {
  /** The key is locked, and must be released. */
  isWon: boolean;
  found: Lookup;
}

interface Claiming extends Deferred<Claimed> {
  hold: Hold;
  /** It has been in a batch that failed for a reason that may be another's. */
  isRetry?: boolean;
}

interface Task extends Deferred<Reply[] | undefined> {
  statements: Statement[];
  hold: Hold;
}

/**
 * Locks and looks up all the keys of an instance on one connection. Each round trip carries every
 * waiting unlock, then every try-lock, then their lookups, then the small writes.
 */
export class LockSession implements LockOwner, Lender {
  readonly isPooled: boolean;
  private readonly connection: LockConnection;
  private readonly held = new Map<string, Hold>();
  private readonly claims = new FairQueue<Claiming>();
  /** Each goes in a batch of its own, so that one bad id fails no other. */
  private readonly suspects: Claiming[] = [];
  private readonly tasks: Task[] = [];
  private readonly loans: Deferred<Lease | undefined>[] = [];
  private unlocks: string[] = [];
  private flushed?: Deferred<void>;
  private linger?: NodeJS.Timeout;
  private running?: Promise<void>;
  private isClosed = false;

  constructor(
    appPool: PgPool,
    server: Survey,
    private readonly keys: KeyTable,
  ) {
    this.isPooled = server.isPooled;
    this.connection = new LockConnection(appPool, server, this);
  }

  holds(lock: string): boolean {
    return this.held.has(lock);
  }

  /** Also locks a held key again after the connection was lost. */
  claim(hold: Hold): Promise<Claimed> {
    if (this.isClosed) return Promise.reject(new Error('The app is shutting down'));
    const claiming = { ...deferred<Claimed>(), hold };
    this.claims.push(hold.key?.id.clientId, claiming);
    this.schedule();
    return claiming.promise;
  }

  /** A transaction has found the hold's session dead, perhaps before we have. */
  async reclaim(hold: Hold, deadToken: string): Promise<void> {
    if (deadToken === this.connection.token) this.connection.drop(new Error('Its locks are gone'));
    await this.claim(hold);
  }

  /** Commits the statements under the key's lock. Resolves to nothing, unsent, if that is gone. */
  send(hold: Hold, statements: Statement[]): Promise<Reply[] | undefined> {
    const task = { ...deferred<Reply[] | undefined>(), hold, statements };
    this.tasks.push(task);
    this.schedule();
    return task.promise;
  }

  release(hold: Hold): void {
    hold.isReleased = true;
    const lock = hold.key?.lock;
    if (lock && this.held.get(lock) === hold) {
      this.held.delete(lock);
      if (hold.token === this.connection.token) this.unlocks.push(lock);
    }
    this.flushSoon();
  }

  /** Resolves once the keys that were released are free. Never rejects. */
  flush(): Promise<void> {
    if (!this.connection.token) return Promise.resolve();
    this.schedule();
    return (this.flushed ??= deferred()).promise;
  }

  lend(): Promise<Lease | undefined> {
    const loan = deferred<Lease | undefined>();
    this.loans.push(loan);
    this.schedule();
    return loan.promise;
  }

  async close(): Promise<void> {
    this.isClosed = true;
    this.held.clear();
    await this.flush();
    await this.connection.close();
  }

  onLost(token: string): void {
    this.unlocks = [];
    for (const hold of this.held.values()) if (hold.token === token) this.claim(hold).catch(ignore);
  }

  onHeartbeat(): void {
    void this.flush();
  }

  heldLocks(): string[] {
    return [...this.held].flatMap(([lock, { token }]) =>
      token === this.connection.token ? lock : [],
    );
  }

  private flushSoon(): void {
    this.linger ??= leaveScopes(() => setTimeout(() => this.endLinger(), LINGER_MS).unref());
  }

  private endLinger(): void {
    this.linger = undefined;
    if (this.unlocks.length > 0 || this.held.size === 0) void this.flush();
  }

  private schedule(): void {
    // The requests that this turn of the event loop has yet to read get into the same batch.
    this.running ??= leaveScopes(() => new Promise(setImmediate).then(() => this.work()));
  }

  private async work(): Promise<void> {
    for (;;) {
      // No new key is taken while work is starved, so that the pooler's server comes free.
      const hasClaims =
        this.loans.length === 0 && (this.suspects.length > 0 || !this.claims.isEmpty);
      if (hasClaims || this.tasks.length > 0 || this.flushed) await this.sendBatch(hasClaims);
      else if (this.loans.length > 0) await this.lendTo(this.loans.shift()!);
      else break;
    }
    this.running = undefined;
  }

  private lendTo(borrower: Deferred<Lease | undefined>): Promise<void> {
    return new Promise((onReturn) => {
      const loan = this.connection.lend(onReturn);
      borrower.resolve(loan);
      if (!loan) onReturn();
    });
  }

  private takeClaims(): Claiming[] {
    const claims = this.suspects.splice(0, 1);
    if (claims.length > 0) return claims;
    while (claims.length < MAX_BATCH && !this.claims.isEmpty) claims.push(this.claims.shift()!);
    return claims;
  }

  private takeTasks(): Task[] {
    return this.tasks.splice(0, MAX_BATCH).filter(({ hold, resolve }) => {
      if (!hold.isReleased && hold.token === this.connection.token) return true;
      return void resolve(undefined);
    });
  }

  /** Locks are re-entrant on one connection, so only this can keep out a second local owner. */
  private contenders(claims: Claiming[]): Map<string, Hold> {
    const wanted = new Map<string, Hold>();
    for (const { hold } of claims) {
      const lock = hold.key?.lock;
      if (!lock || hold.isReleased || wanted.has(lock)) continue;
      const owner = this.held.get(lock);
      if (!owner || (owner === hold && hold.token !== this.connection.token))
        wanted.set(lock, hold);
    }
    return wanted;
  }

  private async sendBatch(takesClaims: boolean): Promise<void> {
    const { connection, held, unlocks, flushed } = this;
    this.unlocks = [];
    this.flushed = undefined;
    const [claims, tasks] = [takesClaims ? this.takeClaims() : [], this.takeTasks()];
    const wanted = this.contenders(claims);
    const statements: Statement[] = unlocks.length > 0 ? [unlockKeys(unlocks)] : [];
    const claimsAt = statements.length;
    if (claims.length > 0) {
      statements.push(tryKeys([...wanted].map(([lock, { isCovered }]) => ({ lock, isCovered }))));
      // A statement of its own, so that its snapshot is taken after the locks.
      statements.push(this.keys.lookUp(claims.map(({ hold }) => hold.key?.id)));
    }
    const tasksAt = statements.length;
    for (const task of tasks) statements.push(...task.statements);

    let timeoutMs = 0;
    for (const hold of held.values()) timeoutMs = Math.max(timeoutMs, hold.timeoutMs);
    for (const { hold } of claims) timeoutMs = Math.max(timeoutMs, hold.timeoutMs);
    const wasConnected = !!connection.token;
    try {
      if (!wasConnected && claims.length === 0) return;
      const replies = await connection.send(statements, held.size + claims.length > 0, timeoutMs);
      if (claims.length > 0) this.settle(claims, wanted, replies[claimsAt], replies[claimsAt + 1]);
      let at = tasksAt;
      for (const task of tasks) task.resolve(replies.slice(at, (at += task.statements.length)));
    } catch (error) {
      if (error instanceof BatchError) this.blame(error, error.index - tasksAt, claims, tasks);
      else this.failAll(error, claims, tasks, wasConnected);
    } finally {
      flushed?.resolve();
      if (connection.token && (this.unlocks.length > 0 || held.size === 0)) this.flushSoon();
    }
  }

  private settle(
    claims: Claiming[],
    wanted: Map<string, Hold>,
    tried: Reply,
    lookups: Reply,
  ): void {
    const [isReadOnly, results] = tried.rows[0];
    if (isReadOnly === 'true') {
      const error = new Error('The database server is read-only');
      for (const { reject } of claims) reject(error);
      return this.connection.drop(error);
    }
    const won = new Set([...wanted.values()].filter((_, index) => results![index] === '1'));
    const found = readLookups(lookups);
    for (const [index, { hold, resolve }] of claims.entries()) {
      const lookup = found.get(index) ?? 'absent';
      const isFinished = typeof lookup !== 'string' || lookup === 'large';
      const isLocked = won.delete(hold);
      const isWon = !hold.key || (isLocked && !isFinished && !hold.isReleased);
      if (isLocked && isWon) {
        hold.token = this.connection.token;
        this.held.set(hold.key!.lock, hold);
      } else if (isLocked) this.unlocks.push(hold.key!.lock);
      resolve({ isWon, found: lookup });
    }
  }

  /** Fails the owner of the statement that failed, and sends the others again. */
  private blame({ cause }: BatchError, index: number, claims: Claiming[], tasks: Task[]): void {
    const culprit =
      index < 0 ? undefined : tasks.find((task) => (index -= task.statements.length) < 0);
    culprit?.reject(cause);
    this.tasks.unshift(...tasks.filter((task) => task !== culprit));
    for (const claiming of claims) {
      if (culprit) this.claims.push(claiming.hold.key?.id.clientId, claiming);
      else if (claims.length > 1 && !isPassing(cause)) this.suspects.push(claiming);
      else claiming.reject(cause);
    }
  }

  /** A write may have been committed. A claim has left nothing, and gets one new connection. */
  private failAll(error: unknown, claims: Claiming[], tasks: Task[], wasConnected: boolean): void {
    for (const { reject } of tasks) reject(error);
    const mayBeStale = wasConnected || sqlState(error)?.startsWith('57P');
    for (const claiming of claims) {
      if (claiming.isRetry || !mayBeStale) claiming.reject(error);
      else this.claims.push(claiming.hold.key?.id.clientId, { ...claiming, isRetry: true });
    }
  }
}
