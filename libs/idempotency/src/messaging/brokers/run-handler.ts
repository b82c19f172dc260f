import { ExecutionContextHost } from '@nestjs/core/helpers/execution-context-host.js';
import { isObservable, lastValueFrom, toArray } from 'rxjs';
import { IdempotencyException, messageOf } from '../../core/exception.js';
import type { Broker, Message, Verdict } from './broker.js';
import type { Consumer } from '../consumer.js';
import { asksForRedelivery } from '../envelope.js';
import { type DeadLetter, type Attempt, attemptsByContext } from './attempt.js';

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

/** What Nest's default filter makes of every exception but an `RpcException`. */
const UNEXPECTED = 'Internal server error';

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
  const [replies] = await Promise.allSettled([listener(message[0], context).then(repliesOf)]);
  const error: unknown = replies.status === 'rejected' ? replies.reason : undefined;
  const { ending, rejection } = attempt;

  const result = (verdict: Verdict, deadLetter?: DeadLetter): HandlerResult => ({
    consumer,
    replies,
    verdict,
    deadLetter,
  });
  const because = (reason: string): DeadLetter =>
    deadLetterOf(consumer, [message[0], context], new Error(reason, { cause: error }));

  if (ending === 'committed') return result('done');
  const wantsItAgain = rejection?.requeue || asksForRedelivery(error);
  const again = (): HandlerResult =>
    result('retry', ending ?? because('The message keeps failing.'));
  // This comes before a filter's rejection, which was written for the handler's own errors.
  if (isTransient(ending?.error) && (wantsItAgain || !isRequest)) return result('wait');
  if (wantsItAgain) return again();
  if (attempt.deadLetter) return result('drop', attempt.deadLetter);
  if (rejection) {
    return result('drop', isDecorated ? because('The message was rejected by hand.') : undefined);
  }
  if (!isDecorated && replies.status === 'fulfilled') return result('done');
  if (isDecorated && !ending && !isUnexpected(error)) {
    return result('drop', because('A guard refused the message.'));
  }
  // The sender of a request is told, and must not find that it ran later after all.
  return isRequest ? result('drop') : again();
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

/** The store is away or busy. A timeout can be retried too, but may be the message's own fault. */
function isTransient(error: unknown): boolean {
  return (
    error instanceof IdempotencyException && error.retryable && error.code !== 'idempotency_timeout'
  );
}

/** Tells a guard that broke, as when its database is down, from one that said no. */
function isUnexpected(error: unknown): boolean {
  return error instanceof Error || messageOf(error) === UNEXPECTED;
}
