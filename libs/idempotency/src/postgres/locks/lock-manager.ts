import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { type Deferred, deferred, ignore, LATE, within } from '../../core/async.js';
import { leaveScopes } from '../../core/scope.js';
import { type Claimed, type PendingClaim, ClaimQueue, type KeyLock } from './claim-queue.js';
import { type KeyTable, readLookups } from '../tables/key-table.js';
import type { Connection } from '../connection/connection.js';
import { LockConnection, type LockOwner } from './lock-connection.js';
import { MAX_BATCH, tryKeys, unlockKeys } from './lock-statements.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import type { Lender, Pool } from '../connection/pool.js';
import type { ServerInfo } from '../connection/server-info.js';
import { SidePool } from '../connection/side-pool.js';
import { WriteQueue } from './write-queue.js';

/** How long an unlock that nobody waits for may wait for a batch to ride in. */
const LINGER_MS = 10;

/** How often a key whose lock was lost is tried again. */
const REGAIN_MS = 250;

/** While the pooler is starved, turns of this length without new keys alternate with turns with them. */
const TURN_MS = 1_000;

/** How long small writes wait for the spare connection, before each takes one from the pool. */
const SPARE_WAIT_MS = 250;

/**
 * Locks and looks up all the keys of an instance on one connection. Each round trip carries every
 * waiting unlock, then every try-lock, then their lookups. It writes nothing.
 */
export class LockManager implements LockOwner, Lender {
  readonly isPooled: boolean;
  private readonly connection: LockConnection;
  private readonly held = new Map<string, KeyLock>();
  private readonly claims = new ClaimQueue();
  private readonly spare: SidePool;
  private readonly writes: WriteQueue;
  private readonly loans: Deferred<Connection | undefined>[] = [];
  private unlocks: string[] = [];
  private flushed?: Deferred<void>;
  private linger?: NodeJS.Timeout;
  private running?: Promise<void>;
  private yieldsUntil = -Infinity;
  private isClosed = false;

  constructor(
    server: ServerInfo,
    private readonly keys: KeyTable,
    private readonly pool: Pool,
  ) {
    this.isPooled = server.isPooled;
    const sidePool = (name: string): SidePool => new SidePool(pool.database, this.isPooled, name);
    this.connection = new LockConnection(sidePool('idempotency locks'), server, this);
    this.spare = sidePool('idempotency spare');
    this.writes = new WriteQueue(this.connection, (timeoutMs) => this.connectToWrite(timeoutMs));
    this.connection.open().catch(ignore);
  }

  holds(lock: string): boolean {
    return this.held.has(lock);
  }

  /** Also locks a held key again after the connection was lost. */
  claim(keyLock: KeyLock): Promise<Claimed> {
    if (this.isClosed) return Promise.reject(new Error('The app is shutting down'));
    this.schedule();
    return this.claims.add(keyLock);
  }

  /** A transaction has found the key's lock connection dead, perhaps before we have. */
  async reclaim(keyLock: KeyLock, deadToken: string): Promise<void> {
    if (deadToken === this.connection.token) this.connection.drop(new Error('Its locks are gone'));
    await this.claim(keyLock);
  }

  /** Commits the statements under the key's lock. Resolves to nothing if it has written nothing. */
  send(keyLock: KeyLock, statements: Statement[]): Promise<Reply[] | undefined> {
    return this.writes.add(keyLock, statements);
  }

  release(keyLock: KeyLock): void {
    keyLock.isReleased = true;
    // A write proves only that the session lives, so its key must stay ours until it has arrived.
    const { writing } = keyLock;
    if (writing) return void writing.catch(ignore).then(() => this.release(keyLock));
    const lock = keyLock.key?.lock;
    if (lock && this.held.get(lock) === keyLock) {
      this.held.delete(lock);
      if (keyLock.token === this.connection.token) this.unlocks.push(lock);
    }
    this.flushSoon();
  }

  /** Resolves once the keys that were released are free. Never rejects. */
  flush(): Promise<void> {
    if (!this.connection.token) return Promise.resolve();
    this.schedule();
    return (this.flushed ??= deferred()).promise;
  }

  /** Awaited before an answer leaves, since the process may be frozen right after it. */
  leavePoolerIfIdle(): Promise<void> | undefined {
    return this.isPooled && this.held.size === 0 ? this.flush() : undefined;
  }

  lend(): Promise<Connection | undefined> {
    if (!this.isPooled) return this.spare.connect();
    const loan = deferred<Connection | undefined>();
    this.loans.push(loan);
    this.schedule();
    return loan.promise;
  }

  async close(): Promise<void> {
    this.isClosed = true;
    this.held.clear();
    await this.flush();
    await Promise.all([this.connection.close(), this.spare.close()]);
  }

  onLost(token: string): void {
    this.unlocks = [];
    // Claims that were held back for another instance's turn can go now.
    this.schedule();
    for (const keyLock of this.held.values())
      if (keyLock.token === token) void this.regain(keyLock);
  }

  onHeartbeat(): void {
    void this.flush();
  }

  heldLocks(): string[] {
    return [...this.held].flatMap(([lock, { token }]) =>
      token === this.connection.token ? lock : [],
    );
  }

  private async connectToWrite(timeoutMs: number): Promise<Connection | undefined> {
    const request = { clientId: undefined, isSecond: false, timeoutMs };
    if (this.isPooled)
      return this.pool.lease({ ...request, isolationLevel: 'READ COMMITTED' }, this);
    const connecting = this.spare.connect();
    const connection = await within(SPARE_WAIT_MS, connecting);
    if (connection !== LATE) return connection;
    return void connecting.then((late) => late.release(), ignore);
  }

  private async regain(keyLock: KeyLock): Promise<void> {
    while (
      this.held.get(keyLock.key!.lock) === keyLock &&
      keyLock.token !== this.connection.token
    ) {
      const claimed = await this.claim(keyLock).catch(ignore);
      if (!claimed?.isWon) await sleep(REGAIN_MS, undefined, { ref: false });
    }
  }

  private flushSoon(): void {
    this.linger ??= leaveScopes(() => setTimeout(() => this.endLinger(), LINGER_MS).unref());
  }

  private endLinger(): void {
    this.linger = undefined;
    if (this.unlocks.length > 0 || this.held.size === 0) void this.flush();
  }

  private schedule(): void {
    this.running ??= leaveScopes(() => this.work());
  }

  private async work(): Promise<void> {
    for (;;) {
      // The requests that this turn of the event loop has yet to read get into the same batch.
      // A longer wait would make larger batches, but let the pool run out of work meanwhile.
      await nextTurn();
      // Only an instance that holds no key gives the pooler's server to the next one.
      const isYielding = !!this.connection.token && performance.now() < this.yieldsUntil;
      const hasClaims = !this.claims.isEmpty && this.loans.length === 0 && !isYielding;
      if (hasClaims || this.flushed) await this.sendBatch(hasClaims);
      else if (this.loans.length > 0) await this.lendTo(this.loans.shift()!);
      else break;
    }
    this.running = undefined;
  }

  private async lendTo(borrower: Deferred<Connection | undefined>): Promise<void> {
    const returned = deferred();
    const loan = this.connection.lend(returned.resolve);
    borrower.resolve(loan);
    if (!loan) return;
    await returned.promise;
    const now = performance.now();
    if (now > this.yieldsUntil + TURN_MS) this.yieldsUntil = now + TURN_MS;
    // The borrower's commit has ended the idle timeout, and a batch sets it again.
    void this.flush();
  }

  /** Locks are re-entrant on one connection, so only this can keep out a second local owner. */
  private contenders(claims: PendingClaim[]): Map<string, KeyLock> {
    const wanted = new Map<string, KeyLock>();
    for (const { keyLock } of claims) {
      const lock = keyLock.key?.lock;
      if (!lock || keyLock.isReleased || wanted.has(lock)) continue;
      const owner = this.held.get(lock);
      if (!owner || (owner === keyLock && keyLock.token !== this.connection.token))
        wanted.set(lock, keyLock);
    }
    return wanted;
  }

  private async sendBatch(takesClaims: boolean): Promise<void> {
    const { connection, held, unlocks, flushed } = this;
    this.unlocks = [];
    this.flushed = undefined;
    const claims = takesClaims ? this.claims.take(MAX_BATCH) : [];
    const wanted = this.contenders(claims);
    const statements: Statement[] = unlocks.length > 0 ? [unlockKeys(unlocks)] : [];
    const claimsAt = statements.length;
    if (claims.length > 0) {
      statements.push(tryKeys([...wanted].map(([lock, { isCovered }]) => ({ lock, isCovered }))));
      // A statement of its own, so that its snapshot is taken after the locks.
      statements.push(this.keys.lookUp(claims.map(({ keyLock }) => keyLock.key?.id)));
    }

    let timeoutMs = 0;
    for (const keyLock of held.values()) timeoutMs = Math.max(timeoutMs, keyLock.timeoutMs);
    for (const { keyLock } of claims) timeoutMs = Math.max(timeoutMs, keyLock.timeoutMs);
    try {
      if (!connection.token && claims.length === 0) return;
      const replies = await connection.send(statements, held.size + claims.length > 0, timeoutMs);
      if (claims.length > 0) this.settle(claims, wanted, replies[claimsAt], replies[claimsAt + 1]);
    } catch (error) {
      if (connection.token) this.claims.blame(claims, error);
      else this.claims.retry(claims, error);
    } finally {
      flushed?.resolve();
      if (connection.token && (this.unlocks.length > 0 || held.size === 0)) this.flushSoon();
    }
  }

  private settle(
    claims: PendingClaim[],
    wanted: Map<string, KeyLock>,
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
    for (const [index, { keyLock, resolve }] of claims.entries()) {
      const lookup = found.get(index) ?? 'absent';
      // A late retry may claim a resumed key, but an owner that lost its lock may not go on.
      const isOver = lookup === 'large' || (lookup === 'resumed' && !!keyLock.token);
      const isFinished = typeof lookup !== 'string' || isOver;
      const isLocked = won.delete(keyLock);
      const isWon = !keyLock.key || (isLocked && !isFinished && !keyLock.isReleased);
      if (isLocked && isWon) {
        keyLock.token = this.connection.token;
        this.held.set(keyLock.key!.lock, keyLock);
      } else if (isLocked) this.unlocks.push(keyLock.key!.lock);
      resolve({ isWon, found: lookup });
    }
  }
}
