import { type CallHandler, type ExecutionContext, HttpException } from '@nestjs/common';
import { from, lastValueFrom, mergeAll, type Observable, toArray } from 'rxjs';
import type { Engine } from '../core/engine.js';
import type { Identity } from '../core/execute.js';
import type { Execution } from '../core/execution.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { consumerScope, isAbsent, keyText } from '../core/identity.js';
import { runOnce } from '../core/run-once.js';
import { IdempotencyException } from '../core/exception.js';
import { asAttempt } from '../transport/handler-watch.js';
import type { Consumer } from './consumer.js';
import { reportDeadLetter } from './dead-letter.js';
import { envelopeOf, isRpcRefusal } from './envelope.js';
import { messageKey } from './message-key.js';
import { type Attempt, attemptsByContext } from './brokers/attempt.js';
import { readStoredReplies, toStoredReply } from './replies.js';

/** An event has one reply, undefined: some transports fail on an empty stream. */
const NO_REPLY = [undefined];

/** One message for one consumer: runs it once, and holds its replies until the commit. */
export class ProtectedMessage {
  private execution?: Execution;
  private readonly transportContext: object;
  private readonly attempt?: Attempt;
  private progress: 'received' | 'identified' | 'claimed' = 'received';
  private replies: unknown[] = [];

  constructor(
    private readonly engine: Engine,
    private readonly consumer: Consumer,
    private readonly context: ExecutionContext,
  ) {
    this.transportContext = Object(context.getArgByIndex(1)) as object;
    this.attempt = attemptsByContext.get(this.transportContext);
  }

  first(next: CallHandler): Observable<unknown> {
    this.engine.activity.begin();
    return from(this.consume(next).finally(() => this.engine.activity.end())).pipe(mergeAll());
  }

  last(next: CallHandler): Observable<unknown> {
    // Every value is a reply.
    const handle = (): Observable<unknown[]> => next.handle().pipe(toArray());
    return asAttempt(this.execution!, { handle }).pipe(mergeAll());
  }

  private async consume(next: CallHandler): Promise<unknown[]> {
    const { consumer, attempt, context } = this;
    try {
      const { replayed, body, isSettled } = await runOnce(this.engine, {
        origin: { source: 'message', operation: consumer.handler.label, context },
        limits: consumer.limits,
        identify: (execution) => this.identify(execution),
        work: (execution) => this.work(execution, next),
      });
      if (attempt) attempt.ending = 'committed';
      if (consumer.isEvent) return NO_REPLY;
      if (isSettled) return [this.engine.codec.decode(body)];
      return replayed ? readStoredReplies(body.toString()) : this.replies;
    } catch (error) {
      const isPermanent = this.isPermanent(error);
      const failure = { error, context, key: this.execution?.id?.key, isPermanent };
      if (attempt) attempt.ending = failure;
      const isDealtWith = attempt
        ? isPermanent || attempt.rejection
        : isPermanent && (await reportDeadLetter(consumer, failure));
      // A transport that redelivers does so when an event's handler throws.
      if (isDealtWith && consumer.isEvent) return NO_REPLY;
      throw await asRpcError(error);
    }
  }

  private async identify(execution: Execution): Promise<Identity> {
    this.execution = execution;
    const { context } = this;
    const { name, options } = this.consumer;
    const envelope = envelopeOf(this.transportContext);
    const key = await messageKey(options, context, envelope);
    if (isAbsent(key) && options.required !== false) {
      const reason =
        typeof options.key === 'function'
          ? 'The message has no id: the "key" function of @Idempotent() returned nothing.'
          : 'The message has no id. Send one, or set "key" on @Idempotent().';
      throw new IdempotencyException('idempotency_key_missing', reason);
    }
    const identity = {
      id: isAbsent(key) ? undefined : { clientId: consumerScope(name), key: keyText(key) },
      fingerprint: options.fingerprint
        ? fingerprintOf('message', await options.fingerprint(context))
        : fingerprintOf('message', envelope.pattern, context.getArgByIndex(0)),
    };
    this.progress = 'identified';
    return identity;
  }

  private async work(execution: Execution, next: CallHandler): Promise<Buffer> {
    this.progress = 'claimed';
    this.replies = await lastValueFrom(next.handle().pipe(toArray()));
    if (execution.handler === 'threw' || execution.handler === 'running') {
      throw new Error('An interceptor answered for a handler that failed or was still running.');
    }
    if (this.attempt?.rejection) {
      // The same as throwing, also to a store that must decide whether the key may run again.
      execution.disown();
      throw new Error('The message was rejected by hand.');
    }
    return Buffer.from(
      JSON.stringify(this.consumer.isEvent ? [] : this.replies.map(toStoredReply)),
    );
  }

  /** Whether every redelivery would fail in the same way. */
  private isPermanent(error: unknown): boolean {
    if (this.execution?.hasFailedForGood) return true;
    if (error instanceof IdempotencyException) {
      if (error.code === 'idempotency_response_too_large') return true;
      // A 5xx before the claim is the store's fault, not the message's.
      return this.progress !== 'claimed' && !error.retryable && error.getStatus() < 500;
    }
    if (this.progress === 'received') {
      // A key function has tripped over a malformed payload. A failed fetch() has a cause.
      return (error instanceof TypeError || error instanceof SyntaxError) && !error.cause;
    }
    if (this.execution!.handler !== 'pending') return false;
    // A pipe rejected the payload.
    if (error instanceof HttpException) return [400, 422].includes(error.getStatus());
    return isRpcRefusal(error);
  }
}

/** Nest would answer an `HttpException` with "Internal server error" here. */
async function asRpcError(error: unknown): Promise<unknown> {
  if (!(error instanceof IdempotencyException)) return error;
  const { RpcException } = await import('@nestjs/microservices');
  return new RpcException(error.getResponse());
}
