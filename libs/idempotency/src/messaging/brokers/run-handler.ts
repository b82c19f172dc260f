import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import { isObservable, lastValueFrom, toArray } from 'rxjs';
import { IdempotencyException } from '../../core/exception.js';
import { enterScope } from '../../core/scope.js';
import type { Consumer } from '../consumer.js';
import { asksForRedelivery } from '../envelope.js';
import type { DeadLetter } from '../message.js';
import { type Attempt, attemptsByContext } from './attempt.js';
import type { Broker, Message, Verdict } from './broker.js';

/** A handler as Nest's server calls it: with its guards, interceptors and exception filters. */
export interface Listener {
  (data: unknown, context: object): Promise<unknown>;
  isEventHandler?: boolean;
  extras?: object;
  next?: Listener;
}

export interface Subscriber {
  listener: Listener;
  /** An undecorated handler borrows the options of a consumer that shares its messages. */
  consumer: Consumer;
  isDecorated: boolean;
}

/** How one handler's attempt ended. */
export interface HandlerResult {
  consumer: Consumer;
  replies: PromiseSettledResult<unknown[]>;
  verdict: Verdict;
  /** What `onDeadLetter` is told, if this is the message's last attempt. */
  deadLetter?: DeadLetter;
}

/** Hands a message to one handler, and judges how that ended. */
export async function runHandler(
  broker: Broker,
  { listener, consumer, isDecorated }: Subscriber,
  message: Message,
  isRequest: boolean,
): Promise<HandlerResult> {
  const attempt: Attempt = {};
  const context = broker.deferAcks(message[1], attempt);
  attemptsByContext.set(context, attempt);
  const [replies] = await Promise.allSettled([
    enterScope(context, () => listener(message[0], context).then(repliesOf)),
  ]);
  const filtered: unknown = replies.status === 'rejected' ? replies.reason : undefined;
  const { hasPassedGuards, guardFailure, ending, rejection } = attempt;
  if (ending === 'committed') return { consumer, replies, verdict: 'done' };

  const error = (ending ?? guardFailure)?.error ?? filtered;
  const end = (verdict: Verdict, why?: DeadLetter | string): HandlerResult => {
    if (typeof why !== 'string') return { consumer, replies, verdict, deadLetter: why };
    const reason = new Error(why, { cause: error });
    return { ...failed(consumer, [message[0], context], verdict, reason), replies };
  };
  const wantsRetry = rejection?.requeue || asksForRedelivery(filtered);
  // These two come before a filter's rejection, which was written for the handler's own errors.
  if (isStoreFault(error) && (wantsRetry || !isRequest)) return end('wait');
  if (guardFailure?.isRefusal) return end('drop', 'A guard refused the message.');
  if (!wantsRetry) {
    if (ending?.isPermanent) return end('drop', ending);
    if (hasPassedGuards && rejection) return end('drop', 'The message was rejected by hand.');
    if (hasPassedGuards && !isDecorated && replies.status === 'fulfilled') return end('done');
    // The sender of a request is told, and must not find that it ran later after all.
    if (isRequest) return end('drop');
  }
  return end('retry', ending ?? 'The message keeps failing.');
}

/** The result for a failure that the handler's interceptor has not seen. */
export function failed(
  consumer: Consumer,
  message: Message,
  verdict: Verdict,
  error: unknown,
): HandlerResult {
  const { controller, method } = consumer.handler;
  const context = new ExecutionContextHost(message, controller, method as () => void);
  context.setType('rpc');
  const replies = { status: 'rejected', reason: error } as const;
  return { consumer, replies, verdict, deadLetter: { error, context } };
}

async function repliesOf(result: unknown): Promise<unknown[]> {
  return isObservable(result) ? lastValueFrom(result.pipe(toArray())) : [result];
}

/** The store is away or busy. Other errors can be retried too, but may be the message's own fault. */
function isStoreFault(error: unknown): boolean {
  if (!(error instanceof IdempotencyException)) return false;
  return error.code === 'idempotency_unavailable' || error.code === 'idempotency_key_in_flight';
}
