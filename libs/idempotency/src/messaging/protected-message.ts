import { type CallHandler, type ExecutionContext, HttpException } from '@nestjs/common';
import { from, lastValueFrom, mergeAll, type Observable, toArray } from 'rxjs';
import type { Engine } from '../core/engine.js';
import { Execution } from '../core/execution.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { consumerScope, isAbsent, keyText } from '../core/identity.js';
import { logError } from '../core/log.js';
import { type Identity, runOnce } from '../core/run-once.js';
import { IdempotencyException } from '../idempotency.exception.js';
import type { Consumer } from './consumer.js';
import { type Delivery, headerOf, type Verdict } from './delivery.js';
import { Settlement } from './settlement.js';

/** The handler rejected its message by hand, which undoes its writes as a throw would. */
class RejectedByHand extends Error {
  constructor(readonly verdict: Verdict) {
    super('The handler rejected the message.');
  }
}

/** One message for one consumer: runs it once, and answers the broker after the commit. */
export class ProtectedMessage {
  private readonly execution: Execution;
  private readonly settlement: Settlement;
  private readonly delivery: Delivery;
  private isIdentified = false;

  constructor(
    private readonly engine: Engine,
    private readonly consumer: Consumer,
    private readonly context: ExecutionContext,
  ) {
    const origin = { source: 'message', operation: consumer.handler.label, context } as const;
    this.execution = new Execution(engine, consumer.limits, origin);
    this.settlement = Settlement.of(Object(context.getArgByIndex(1)) as object, consumer);
    this.delivery = this.settlement.delivery;
  }

  first(next: CallHandler): Observable<unknown> {
    this.engine.activity.begin();
    return from(this.consume(next).finally(() => this.engine.activity.end())).pipe(mergeAll());
  }

  last(next: CallHandler): Observable<unknown> {
    return this.execution.run(() => next.handle());
  }

  /** Resolves to the replies. An event has one, undefined: some transports fail on an empty stream. */
  private async consume(next: CallHandler): Promise<unknown[]> {
    const { isEvent } = this.consumer;
    try {
      const ran = await runOnce(this.execution, {
        identify: () => this.identify(),
        work: () => this.work(next),
      });
      await this.settlement.report('done', !ran.replayed);
      if (isEvent) return [undefined];
      return (ran.value ?? (JSON.parse(ran.json, reviveBuffers) as Reply[])).map(
        ({ value }) => value,
      );
    } catch (error) {
      const verdict = await this.judge(error);
      await this.settlement.report(verdict, false);
      // Kafka redelivers an event whose handler throws.
      if (isEvent && (verdict !== 'again' || error instanceof RejectedByHand)) return [undefined];
      throw await asRpcError(error);
    }
  }

  private async identify(): Promise<Identity> {
    const { context, delivery } = this;
    const { key: source, clientId, consumer, fingerprint, required } = this.consumer.options;
    let key: unknown;
    if (typeof source === 'function') key = await source(context);
    else if (source) key = headerOf(delivery, source);
    else key = delivery.id ?? headerOf(delivery, 'Idempotency-Key');
    if (isAbsent(key) && required !== false) {
      const reason = 'The message has no id. Send one, or set "key" on @Idempotent().';
      throw new IdempotencyException('idempotency_key_missing', reason);
    }
    const name =
      typeof clientId === 'function'
        ? await clientId(context)
        : (consumer ?? clientId ?? this.consumer.handler.label);
    const identity = {
      id: isAbsent(key) ? undefined : { clientId: consumerScope(name), key: keyText(key) },
      fingerprint: fingerprint
        ? fingerprintOf('message', await fingerprint(context))
        : fingerprintOf('message', delivery.pattern, context.getArgByIndex(0)),
    };
    this.isIdentified = true;
    return identity;
  }

  private async work(next: CallHandler): Promise<Reply[]> {
    const [outcome] = await Promise.allSettled([lastValueFrom(next.handle().pipe(toArray()))]);
    const verdict = this.delivery.handVerdict?.();
    if (verdict && outcome.status === 'fulfilled') throw new RejectedByHand(verdict);
    this.handVerdict = verdict;
    if (outcome.status === 'rejected') throw outcome.reason;
    return this.consumer.isEvent ? [] : outcome.value.map((value: unknown) => ({ value }));
  }

  private handVerdict?: Verdict;

  private async judge(error: unknown): Promise<Verdict> {
    if (error instanceof RejectedByHand) return error.verdict;
    if (this.handVerdict) return this.handVerdict;
    if (this.isHopeless(error)) return this.deadLetter(error);
    // The sender is told of the handler's failure, and sends again if it wants to.
    return this.delivery.expectsReply && !(error instanceof IdempotencyException)
      ? 'dead'
      : 'again';
  }

  /** Whether every redelivery would fail in the same way, before the handler. */
  private isHopeless(error: unknown): boolean {
    if (error instanceof IdempotencyException) return !error.retryable && !this.execution.claim;
    // A key function that trips over a malformed payload.
    if (!this.isIdentified) return error instanceof TypeError || error instanceof SyntaxError;
    if (this.execution.handler !== 'pending') return false;
    // A pipe rejected the payload.
    return error instanceof HttpException
      ? [400, 422].includes(error.getStatus())
      : 'getError' in Object(error);
  }

  private async deadLetter(error: unknown): Promise<Verdict> {
    const { handler, options } = this.consumer;
    const { pattern, position } = this.delivery;
    const which = JSON.stringify({ pattern, key: this.execution.id?.key, position });
    logError(`${handler.label} can never process the message ${which}`, error);
    try {
      await options.onDeadLetter?.(error, this.context);
      return 'dead';
    } catch (failure) {
      logError('onDeadLetter failed, so the message is left to be delivered again', failure);
      return 'again';
    }
  }
}

/** Wrapped, because JSON would turn an undefined member of a list into null. */
interface Reply {
  value?: unknown;
}

function reviveBuffers(_: string, value: unknown): unknown {
  const { type, data } = Object(value) as { type?: string; data?: number[] };
  return type === 'Buffer' && Array.isArray(data) ? Buffer.from(data) : value;
}

/** Nest would answer an `HttpException` with "Internal server error" here. */
async function asRpcError(error: unknown): Promise<unknown> {
  if (!(error instanceof IdempotencyException)) return error;
  const { RpcException } = await import('@nestjs/microservices');
  return new RpcException(error.getResponse());
}
