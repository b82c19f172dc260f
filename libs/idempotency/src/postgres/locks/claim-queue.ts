import { type Deferred, deferred } from '../../core/async.js';
import { FairQueue } from '../../core/fair-queue.js';
import type { RecordId } from '../../core/store.js';
import { SilenceError } from '../connection/connection.js';
import { isTransient } from '../errors.js';
import type { Lookup } from '../tables/key-table.js';

/** The right to run one key. A request without a key has one too, which locks nothing. */
export interface KeyLock {
  readonly key?: { id: RecordId; lock: string };
  readonly timeoutMs: number;
  /** The session under which the key was last locked. */
  token?: string;
  /** The request's own transaction holds the lock too. */
  isCovered: boolean;
  isReleased: boolean;
  /** Its write in a shared transaction, while that is on its way to the server. */
  writing?: Promise<unknown>;
}

export interface Claimed {
  /** The key is locked, and must be released. */
  isWon: boolean;
  found: Lookup;
}

export interface PendingClaim extends Deferred<Claimed> {
  keyLock: KeyLock;
  /** It was in a batch whose connection broke. */
  isRetry?: boolean;
}

/** The claims that wait for a batch, and what becomes of them when their batch fails. */
export class ClaimQueue {
  private readonly claims = new FairQueue<PendingClaim>();
  /** Each goes in a batch of its own, so that one bad id fails no other. */
  private readonly suspects: PendingClaim[] = [];

  get isEmpty(): boolean {
    return this.suspects.length === 0 && this.claims.isEmpty;
  }

  add(keyLock: KeyLock): Promise<Claimed> {
    const claim = { ...deferred<Claimed>(), keyLock };
    this.push(claim);
    return claim.promise;
  }

  private push(claim: PendingClaim): void {
    this.claims.push(claim.keyLock.key?.id.clientId, claim);
  }

  take(max: number): PendingClaim[] {
    const batch = this.suspects.splice(0, 1);
    if (batch.length > 0) return batch;
    while (batch.length < max && !this.claims.isEmpty) batch.push(this.claims.shift()!);
    return batch;
  }

  /** The server refused a statement that all of them share. */
  blame(batch: PendingClaim[], cause: unknown): void {
    if (batch.length > 1 && !isTransient(cause)) this.suspects.push(...batch);
    else for (const { reject } of batch) reject(cause);
  }

  /**
   * A claim on a broken connection has left nothing, so it gets one new connection. Silence may be
   * a pooler's queue, so after that it is tried for as long as its request waits.
   */
  retry(batch: PendingClaim[], error: unknown): void {
    for (const claim of batch) {
      if (claim.isRetry || claim.keyLock.isReleased) claim.reject(error);
      else this.push({ ...claim, isRetry: !(error instanceof SilenceError) });
    }
  }
}
