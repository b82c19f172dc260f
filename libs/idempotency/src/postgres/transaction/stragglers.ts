import { IdempotencyException } from '../../core/exception.js';
import { logError } from '../../core/log.js';
import { causesOf } from '../errors.js';

/** Retryable, because a shared queue can run another request's statement in the wrong place. */
class RolledBack extends IdempotencyException {}

type Emit = (event: string, ...args: unknown[]) => boolean;

let isWatching = false;

/** For a statement whose transaction has been undone. */
export function rolledBack(what: string): Error {
  if (!isWatching) spareTheProcess();
  const reason = `${what} was rolled back, so no more statements can run in it.`;
  return new RolledBack('idempotency_unavailable', reason);
}

/**
 * A timer's query would have succeeded without the decorator, so nobody awaits it. A listener for
 * `unhandledRejection` would swallow every other rejection too, which is why this wraps `emit`.
 */
function spareTheProcess(): void {
  isWatching = true;
  const emitter = process as unknown as { emit: Emit };
  const emit = emitter.emit;
  emitter.emit = function (event, ...args) {
    const isOurs =
      event === 'unhandledRejection' &&
      [...causesOf(args[0])].some((cause) => cause instanceof RolledBack);
    if (!isOurs) return emit.call(this, event, ...args);
    logError('A statement that nobody awaited was dropped', args[0]);
    return true;
  };
}
