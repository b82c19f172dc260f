import { setTimeout as sleep } from 'node:timers/promises';
import { deferred, type Deferred, LATE, within } from './async.js';
import { idText } from './identity.js';
import type { ClaimRequest, ClaimResult, IdempotencyStore } from './store.js';

/** How often a key held by another process is tried again. */
const POLL_MS = 50;

/** Even a poll at the very end of the wait gets this long to reach the store. */
const MIN_POLL_PATIENCE_MS = 250;

const IN_FLIGHT: ClaimResult = { state: 'in_flight' };

interface Turn {
  attempt?: Promise<ClaimResult>;
  /** Created by the first duplicate that waits for this process to finish the key. */
  left?: Deferred<void>;
}

interface Admission {
  result: ClaimResult;
  waitedMs: number;
}

/**
 * Makes duplicates wait without holding anything in the store. Duplicates in one process share one
 * attempt, so a storm on one key asks the store once at a time.
 */
export class WaitingRoom {
  private readonly turns = new Map<string, Turn>();

  /** After a result of `claimed`, the caller must `leave` when the claim has ended. */
  async admit(store: IdempotencyStore, request: ClaimRequest, waitMs: number): Promise<Admission> {
    const name = this.sharedName(request);
    let waitingSince: number | undefined;
    const waited = (): number => (waitingSince ? performance.now() - waitingSince : 0);

    const attempt = (): Promise<ClaimResult> => {
      if (!waitingSince) return store.claim(request);
      // The key is known to be in flight, and that stays the answer if a poll cannot get through.
      const patienceMs = Math.max(waitMs - waited(), MIN_POLL_PATIENCE_MS);
      return store.claim({ ...request, patienceMs }).catch(() => IN_FLIGHT);
    };

    for (;;) {
      const shared = name === undefined ? undefined : this.turns.get(name);
      const result = await (shared?.attempt ?? this.lead(name, attempt()));
      const heldHere = shared && result.state === 'claimed' ? shared : undefined;
      if (!heldHere && result.state !== 'in_flight') return { result, waitedMs: waited() };

      waitingSince ??= performance.now();
      const remainingMs = waitMs - waited();
      if (remainingMs <= 0) return { result: IN_FLIGHT, waitedMs: waited() };
      if (!heldHere) {
        // Waking on the same tick of the clock lets all the waiters share the next attempt.
        await sleep(Math.min(remainingMs, POLL_MS - (Date.now() % POLL_MS)));
      } else if (this.turns.get(name!) === heldHere) {
        const left = await within(remainingMs, (heldHere.left ??= deferred()).promise);
        if (left === LATE) return { result: IN_FLIGHT, waitedMs: waited() };
      }
    }
  }

  leave(request: ClaimRequest): void {
    const name = this.sharedName(request);
    if (name === undefined) return;
    this.turns.get(name)?.left?.resolve();
    this.forget(name);
  }

  /** The tables that a busy Map has outgrown lie in V8's old space, and would keep whole requests alive. */
  private forget(name: string): void {
    const turn = this.turns.get(name);
    if (turn) turn.attempt = undefined;
    this.turns.delete(name);
  }

  /** A nested claim sees its own uncommitted records, which no other request may be shown. */
  private sharedName({ id, unitOfWork }: ClaimRequest): string | undefined {
    return id && !unitOfWork?.isNested ? idText(id) : undefined;
  }

  private async lead(
    name: string | undefined,
    attempt: Promise<ClaimResult>,
  ): Promise<ClaimResult> {
    if (name === undefined) return attempt;
    this.turns.set(name, { attempt });
    let result: ClaimResult | undefined;
    try {
      return (result = await attempt);
    } finally {
      if (result?.state !== 'claimed') this.forget(name);
    }
  }
}
