import { LATE, within } from '../core/async.js';
import { IdempotencyException } from '../core/exception.js';

const PATIENCE_MS = 5_000;

/** A transaction that has uncommitted writes. */
export interface Waker {
  /** The same for all the transactions of one request. */
  readonly request: object;
  /** Resolves to whether what it has written so far was committed. */
  fate(): Promise<boolean>;
}

/**
 * Tells who woke whom. A mutex or a queue that a handler releases has not waited for its commit.
 * Node runs one thing at a time, so a request that acts in the same run of promises as another's
 * statement was answered has been woken by that one, and may depend on what it wrote.
 */
export class HandOver {
  private waker?: Waker;
  private readonly clear = (): void => (this.waker = undefined);

  /** Called from a promise, so the tick comes after all the promises that follow from it. */
  noteAnswer(waker: Waker): void {
    if (!this.waker) process.nextTick(this.clear);
    this.waker = waker;
  }

  /** Returns nothing if `request` depends on no other. Rejects if that one's work is not kept. */
  wait(request: object): Promise<void> | undefined {
    if (!this.waker || this.waker.request === request) return undefined;
    return within(PATIENCE_MS, this.waker.fate()).then((fate) => {
      if (fate === true) return;
      const what = fate === LATE ? `was not committed within ${PATIENCE_MS} ms` : 'was rolled back';
      const reason = `A shared lock or queue woke this request after another's work, which ${what}.`;
      throw new IdempotencyException('idempotency_unavailable', reason);
    });
  }
}
