import { hash } from 'node:crypto';
import type { ConfirmChannel as RmqChannel, ConsumeMessage as RmqMessage } from 'amqplib';
import { Activity, ignore } from '../../core/async.js';
import { contained, logError } from '../../core/log.js';
import type { Envelope } from '../message.js';
import type { Attempt } from './attempt.js';
import type { Broker, Delivery, Deserializer } from './broker.js';
import { replacing, withMethodsOf } from './broker.js';
import { type QueueOwner, RmqQueue } from './rabbitmq-queue.js';

export interface RmqContext {
  getPattern(): string;
  getMessage(): RmqMessage;
  getChannelRef(): RmqChannel;
}

export interface RmqServer extends QueueOwner {
  deserializer: Deserializer;
  setupChannel(channel: RmqChannel, callback: (error?: unknown) => void): Promise<void>;
  handleEvent(pattern: string, packet: object, context: RmqContext): Promise<unknown>;
  close(): unknown;
  parseMessageContent(content: Buffer): unknown;
}

/** How often a quorum queue has had the message back. No other queue counts. */
const DELIVERY_COUNT = 'x-delivery-count';
/** Half the default `consumer_timeout`, after which RabbitMQ closes the channel for good. */
const MAX_HOLD_MS = 15 * 60_000;
const HELD_TOO_LONG = new Error('The message was held too long.');
/** Bounds the memory for messages that were given back and then ended on another instance. */
const MAX_REMEMBERED = 10_000;

export function rabbitEnvelope(context: RmqContext): Envelope {
  const { properties } = context.getMessage();
  const id = (): unknown => properties.messageId || undefined;
  return { pattern: context.getPattern(), headers: Object.entries(properties.headers ?? {}), id };
}

/**
 * A quorum queue counts the returns of a message, also by a closed channel, and drops it
 * past a limit that a policy can set unseen. So a message is returned once at most, unless a
 * dead-letter exchange would catch it. After that it is retried here, or replaced by a copy.
 */
export class RabbitMq implements Broker<RmqContext> {
  readonly queue: RmqQueue;
  /** What Nest has taken for events, and so will not answer. */
  private readonly events = new WeakSet<RmqContext>();
  /** Messages that need a copy, should they still be here when the channel closes. */
  private readonly needingCopy = new Activity();
  private readonly attemptsOfReturned = new Map<string, number>();
  private subscription?: Subscription;

  constructor(private readonly server: RmqServer) {
    this.queue = new RmqQueue(server);
    const handleEvent = server.handleEvent.bind(server);
    server.handleEvent = (pattern, packet, context) => {
      this.events.add(context);
      return handleEvent(pattern, packet, context);
    };
    const setupChannel = server.setupChannel.bind(server);
    server.setupChannel = async (channel, callback) => {
      try {
        await this.queue.assertKeepsDeadLetters();
      } catch (error) {
        await contained('Closing the server', () => server.close());
        return callback(error);
      }
      // Only the start is checked: failing a reconnection would stop the consumer unnoticed.
      server.setupChannel = setupChannel;
      return setupChannel(channel, callback);
    };
  }

  isRequest(context: RmqContext): boolean {
    return !this.events.has(context) && !!context.getMessage().properties.replyTo;
  }

  deferAcks(context: RmqContext, attempt: Attempt): RmqContext {
    const reject = (requeue = true): void => void (attempt.rejection ??= { requeue });
    return withMethodsOf(context, context.getChannelRef(), {
      ack: ignore,
      ackAll: ignore,
      nack: (_: object, _all?: boolean, requeue?: boolean) => reject(requeue),
      nackAll: reject,
      reject: (_: object, requeue?: boolean) => reject(requeue),
    });
  }

  track(context: RmqContext, abort: (reason: unknown) => void): Delivery<RmqContext> {
    const { server, queue } = this;
    const [channel, message] = [context.getChannelRef(), context.getMessage()];
    const { content, fields, properties } = message;
    // On a first delivery, the header is left over from another queue.
    const count = (fields.redelivered && Number(properties.headers?.[DELIVERY_COUNT])) || 0;
    const limit = queue.deliveryLimit(channel, count);
    const hasSpareReturn = count === 0 && limit > 1;
    const needsCopy = !hasSpareReturn && queue.canCopy(message);
    const earlier = Math.max(count, Number(fields.redelivered), this.recall(message));

    if (this.subscription?.tag !== fields.consumerTag || this.subscription.channel !== channel) {
      this.subscription = new Subscription(channel, fields.consumerTag);
    }
    const { subscription } = this;
    subscription.aborts.add(abort);
    const deadline = setTimeout(abort, MAX_HOLD_MS, HELD_TOO_LONG);
    if (needsCopy) this.needingCopy.begin();

    // Without a count on the message, its next consumer could not tell how often it has failed.
    const redelivers = fields.redelivered
      ? queue.hasExchange && count > 0 && count < limit
      : hasSpareReturn;
    const answer: Delivery['settle'] = async (verdict, attempts, isStopping) => {
      if (verdict === 'done') return channel.ack(message);
      if (verdict === 'drop') return channel.nack(message, false, false);
      if (subscription.isClosed) return;
      if (attempts > 1) this.remember(message, attempts);
      // From RabbitMQ 4.3 on, `reject` counts as a failed delivery and `nack` does not.
      if (verdict === 'retry' && redelivers && !isStopping) return channel.reject(message, true);
      // It would come straight back here.
      if (isStopping && needsCopy) await subscription.cancel();
      if (needsCopy && (await this.copy(channel, message))) return channel.ack(message);
      // Closing the channel returns it to the queue as well.
      if (!isStopping) channel.nack(message, false, true);
    };

    return {
      attempts: earlier,
      maxAttempts: limit + 1,
      isLastChance: !queue.hasExchange && count >= limit,
      redelivers,
      async fresh(attempts) {
        const packet = server.parseMessageContent(content);
        const { data } = await server.deserializer.deserialize(packet, properties);
        return [data, replacing(context, message, asRedelivered(message, attempts, count > 0))];
      },
      settle: (...how) => {
        clearTimeout(deadline);
        subscription.aborts.delete(abort);
        return answer(...how).finally(() => needsCopy && this.needingCopy.end());
      },
    };
  }

  async beforeClose(): Promise<void> {
    await this.subscription?.cancel();
    await this.needingCopy.idle();
  }

  /** Publishes it to the end of its queue, and resolves to whether the broker has confirmed that. */
  private async copy(channel: RmqChannel, { content, properties }: RmqMessage): Promise<boolean> {
    // RabbitMQ would refuse another user's id, and send to the queues in CC once more.
    const headers = { ...properties.headers, CC: undefined, [DELIVERY_COUNT]: undefined };
    const options = { ...properties, userId: undefined, headers };
    const error = await new Promise((resolve) =>
      channel.sendToQueue(this.server.queue, content, options, resolve),
    );
    if (error) logError('A message could not be queued again, so it uses up a delivery', error);
    return !error;
  }

  private remember(message: RmqMessage, attempts: number): void {
    const known = this.attemptsOfReturned.set(digestOf(message), attempts);
    if (known.size > MAX_REMEMBERED) known.delete(known.keys().next().value!);
  }

  private recall(message: RmqMessage): number {
    if (this.attemptsOfReturned.size === 0) return 0;
    const digest = digestOf(message);
    const attempts = this.attemptsOfReturned.get(digest) ?? 0;
    this.attemptsOfReturned.delete(digest);
    return attempts;
  }
}

/** The server's consumer on one channel. A reconnection makes another. */
class Subscription {
  readonly aborts = new Set<(reason: unknown) => void>();
  isClosed = false;
  private cancelling?: Promise<unknown>;

  constructor(
    readonly channel: RmqChannel,
    readonly tag: string,
  ) {
    channel.once('close', () => {
      this.isClosed = true;
      const reason = new Error('The channel has closed.');
      for (const abort of this.aborts) abort(reason);
    });
  }

  /** If this fails the channel is closed, and nothing arrives either way. */
  cancel(): Promise<unknown> {
    return (this.cancelling ??= (async () => this.channel.cancel(this.tag))().catch(ignore));
  }
}

/** What the broker would have sent, for handlers that read it to decide when to give up. */
function asRedelivered(message: RmqMessage, attempts: number, isCounted: boolean): RmqMessage {
  if (attempts === 0) return message;
  const { fields, properties } = message;
  const headers = { ...properties.headers, ...(isCounted && { [DELIVERY_COUNT]: attempts }) };
  return {
    ...message,
    fields: { ...fields, redelivered: true },
    properties: { ...properties, headers },
  };
}

function digestOf({ content, properties }: RmqMessage): string {
  return `${properties.messageId} ${hash('sha256', content)}`;
}
