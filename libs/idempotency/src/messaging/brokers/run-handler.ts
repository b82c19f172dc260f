import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import { isObservable, lastValueFrom, toArray } from 'rxjs';
import { IdempotencyException } from '../../core/exception.js';
import { enterScope } from '../../core/scope.js';
import type { Consumer } from '../consumer.js';
import type { DeadLetter } from '../dead-letter.js';
import { asksForRedelivery } from '../envelope.js';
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
  const result = (verdict: Verdict, deadLetter?: DeadLetter): HandlerResult => ({
    consumer,
    replies,
    verdict,
    deadLetter,
  });
  const because = (reason: string): DeadLetter =>
    deadLetterOf(consumer, [message[0], context], new Error(reason, { cause: error }));
  const retry = (): HandlerResult =>
    result('retry', ending ?? because('The message keeps failing.'));

  const wantsRetry = rejection?.requeue || asksForRedelivery(filtered);
  // These two come before a filter's rejection, which was written for the handler's own errors.
  if (isStoreFault(error) && (wantsRetry || !isRequest)) return result('wait');
  if (guardFailure?.isRefusal) return result('drop', because('A guard refused the message.'));
  if (wantsRetry) return retry();
  if (ending?.isPermanent) return result('drop', ending);
  if (hasPassedGuards && rejection)
    return result('drop', because('The message was rejected by hand.'));
  if (hasPassedGuards && !isDecorated && replies.status === 'fulfilled') return result('done');
  // The sender of a request is told, and must not find that it ran later after all.
  return isRequest ? result('drop') : retry();
}

/** The result for a message that no handler was given. */
export function skipped(
  consumer: Consumer,
  message: Message,
  verdict: Verdict,
  error: unknown,
): HandlerResult {
  const deadLetter = deadLetterOf(consumer, message, error);
  return { consumer, replies: { status: 'rejected', reason: error }, verdict, deadLetter };
}

async function repliesOf(result: unknown): Promise<unknown[]> {
  return isObservable(result) ? lastValueFrom(result.pipe(toArray())) : [result];
}

function deadLetterOf({ handler }: Consumer, message: Message, error: unknown): DeadLetter {
  const { controller, method } = handler;
  const context = new ExecutionContextHost(message, controller, method as () => void);
  context.setType('rpc');
  return { error, context };
}

/** The store is away or busy. Other errors can be retried too, but may be the message's own fault. */
function isStoreFault(error: unknown): boolean {
  if (!(error instanceof IdempotencyException)) return false;
  return error.code === 'idempotency_unavailable' || error.code === 'idempotency_key_in_flight';
}
