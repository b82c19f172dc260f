import { IdempotencyException } from '../../core/exception.js';
import type { Frame } from './frame.js';

/** The one place that knows whether a request's writes can be committed, and why not. */
export class CommitState {
  private lost?: Error;
  private rollbackCause?: Error;
  private wasRefused = false;
  private aborted?: Set<Frame>;
  private failed?: Map<Frame, Error>;

  /** Set once nothing more can be sent, as when it is unknown what the server did. */
  get lostBecause(): Error | undefined {
    return this.lost;
  }

  get isRollbackOnly(): boolean {
    return !!this.rollbackCause;
  }

  /** False if the request has failed for a reason that a retry may not meet. */
  get isFailureFinal(): boolean {
    return !this.lost && !this.wasRefused;
  }

  lose(cause: Error): void {
    this.lost ??= cause;
  }

  /** Forbids the commit, even if the handler catches `cause`. */
  markRollbackOnly(cause: Error): Error {
    this.rollbackCause ??= cause;
    return cause;
  }

  /** The same for a safety net, which can be wrong, so that the failure is never stored. */
  refuse(cause: Error): Error {
    this.wasRefused = true;
    return this.markRollbackOnly(cause);
  }

  /** Everything has been rolled back, so what is written from now on may be committed. */
  reset(): void {
    this.rollbackCause = undefined;
  }

  /** A statement of the frame's owner has failed, which aborts it as it would a real transaction. */
  abort(frame: Frame): void {
    (this.aborted ??= new Set()).add(frame);
  }

  /** Its owner goes back to a savepoint of its own, from before the failure. */
  recover(frame: Frame): void {
    this.aborted?.delete(frame);
  }

  isAborted(frame: Frame | undefined): boolean {
    return !!frame && !!this.aborted?.has(frame);
  }

  /** The frame has lost writes to a failure that could not be undone alone. */
  fail(frame: Frame, cause: Error): void {
    if (!this.failed?.has(frame)) (this.failed ??= new Map()).set(frame, cause);
  }

  /** The failure of the innermost frame that has one, from `top` down to `base`, which is left out. */
  failureIn(top: Frame, base?: Frame): Error | undefined {
    if (!this.failed) return undefined;
    const frame = top.downTo(base).find((each) => this.failed!.has(each));
    return frame && this.failed.get(frame);
  }

  /** Why the open frames up to `top` cannot be committed. */
  obstacle(top: Frame): Error | undefined {
    const cause = this.lost ?? this.rollbackCause ?? this.failureIn(top);
    if (cause || !this.aborted || !top.downTo().some((frame) => this.isAborted(frame)))
      return cause;
    return new Error('An open inner transaction had failed.');
  }
}

/** Retryable, because a shared queue can run another request's statement in the wrong place. */
export function rolledBack(what = "The request's transaction"): Error {
  const reason = `${what} was rolled back, so no more statements can run in it.`;
  return new IdempotencyException('idempotency_unavailable', reason);
}

/** What Postgres would say. The frame has been rolled back, so that other sessions can go on. */
export function inFailedTransaction(): Error {
  const message = 'current transaction is aborted, commands ignored until end of transaction block';
  return Object.assign(new Error(message), { code: '25P02' });
}

export function overlap(how: string): Error {
  return new Error(
    `Inner transactions overlapped: ${how}. They share the request's connection, where locks ` +
      'cannot keep them apart. Run them one after another, or use transaction(), whose calls take turns.',
  );
}
