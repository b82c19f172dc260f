import type { ExecutionContext } from '@nestjs/common';

/** Why a message failed, in the terms of `onDeadLetter`. */
export interface DeadLetter {
  error: unknown;
  context: ExecutionContext;
  key?: string;
}

/** What one handler made of one delivery, for the code that answers the broker. */
export interface Attempt {
  /** The commit, or the failure as it was before any filter. Absent if the interceptor never ran. */
  ending?: 'committed' | DeadLetter;
  deadLetter?: DeadLetter;
  /** The handler, a guard or a filter has rejected the message by hand. */
  rejection?: { requeue: boolean };
}

/** By the transport's context. Only messages from RabbitMQ and Kafka have one. */
export const attemptsByContext = new WeakMap<object, Attempt>();
