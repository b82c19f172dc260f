import type { ExecutionContext } from '@nestjs/common';

/** Why a message can never succeed, in the terms of `onDeadLetter`. */
export interface DeadLetter {
  error: unknown;
  context: ExecutionContext;
  key?: string;
}

/** What one handler made of one delivery, for the code that answers the broker. */
export interface Receipt {
  /** Absent if the message never reached the interceptor. */
  ending?: 'committed' | 'failed';
  deadLetter?: DeadLetter;
  /** The handler, a guard or a filter has rejected the message by hand. */
  rejection?: { requeue: boolean };
}

/** By the transport's context. Only messages from RabbitMQ and Kafka have one. */
export const receipts = new WeakMap<object, Receipt>();
