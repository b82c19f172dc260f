import type { DeadLetter } from '../message.js';

/** What happened while one handler had one message. Each member has one writer. */
export interface Attempt {
  /** From `watchGuards`. */
  hasPassedGuards?: true;
  guardFailure?: { error: unknown; isRefusal: boolean };
  /** From `ProtectedMessage`: the commit, or the failure as it was before any filter. */
  ending?: 'committed' | (DeadLetter & { isPermanent: boolean });
  /** From the broker: the handler, a guard or a filter has rejected the message by hand. */
  rejection?: { requeue: boolean };
}

/** By the transport's context. Only messages from RabbitMQ and Kafka have one. */
export const attemptsByContext = new WeakMap<object, Attempt>();
