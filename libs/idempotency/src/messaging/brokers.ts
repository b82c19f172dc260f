import { Execution } from '../core/execution.js';
import { TRANSPORT } from './consumer.js';
import { type Delivery, headerOf, type Verdict } from './delivery.js';

// Nest's contexts are told apart by their methods, since @nestjs/microservices is an optional peer.

interface RmqContext {
  getPattern(): string;
  getMessage(): { properties: { messageId?: string; replyTo?: string; headers?: object } };
  getChannelRef(): {
    ack(message: object): void;
    nack(message: object, all: boolean, requeue: boolean): void;
  };
}

interface KafkaContext {
  getTopic(): string;
  getPartition(): number;
  getMessage(): { offset: string; headers?: object };
  getConsumer(): { commitOffsets(offsets: object[]): Promise<void> } | undefined;
}

interface NatsContext {
  getSubject(): string;
  getHeaders(): Iterable<[string, string[]]> | undefined;
}

/** Also takes over the context's means of acknowledging, so call it once for each context. */
export function deliveryOf(context: object): Delivery {
  if ('getChannelRef' in context) return rabbitDelivery(context as RmqContext);
  if ('getPartition' in context) return kafkaDelivery(context as KafkaContext);
  if ('getSubject' in context) return natsDelivery(context as NatsContext);
  const other = context as { getPattern?(): string; getMetadata?(): object | undefined };
  return {
    pattern: other.getPattern?.(),
    headers: () => Object.entries(other.getMetadata?.() ?? {}),
  };
}

/** A view of `target` with some methods replaced; the rest still run on `target` itself. */
function withMethods<T extends object>(target: T, replaced: Record<string, unknown>): T {
  return new Proxy(target, {
    get(_, name) {
      const member: unknown = Object.hasOwn(replaced, name)
        ? replaced[name as string]
        : Reflect.get(target, name);
      return typeof member === 'function' ? (member.bind(target) as unknown) : member;
    },
  });
}

function rabbitDelivery(context: RmqContext): Delivery {
  const message = context.getMessage();
  const channel = context.getChannelRef();
  const rejections = new Map<Execution | undefined, Verdict>();
  const reject = (requeue = true): void =>
    void rejections.set(Execution.current(), requeue ? 'again' : 'dead');
  const deferring = withMethods(channel, {
    ack: () => undefined,
    ackAll: () => undefined,
    nack: (_: object, _all?: boolean, requeue?: boolean) => reject(requeue),
    nackAll: reject,
    reject: (_: object, requeue?: boolean) => reject(requeue),
  });
  context.getChannelRef = () => deferring;
  return {
    transport: TRANSPORT.rabbitmq,
    pattern: context.getPattern(),
    id: message.properties.messageId || undefined,
    expectsReply: !!message.properties.replyTo,
    hasDeadLetterPath: true,
    headers: () => Object.entries(message.properties.headers ?? {}),
    handVerdict: () => rejections.get(Execution.current()) ?? rejections.get(undefined),
    settle: (verdict) =>
      verdict === 'done' ? channel.ack(message) : channel.nack(message, false, verdict === 'again'),
  };
}

function kafkaDelivery(context: KafkaContext): Delivery {
  const [topic, partition, { offset, headers }] = [
    context.getTopic(),
    context.getPartition(),
    context.getMessage(),
  ];
  const consumer = context.getConsumer();
  let byHand: object[] | undefined = [];
  if (consumer) {
    const commitOffsets = (offsets: object[]): Promise<void> =>
      byHand ? Promise.resolve(void byHand.push(...offsets)) : consumer.commitOffsets(offsets);
    const deferring = withMethods(consumer, { commitOffsets });
    context.getConsumer = () => deferring;
  }
  return {
    transport: TRANSPORT.kafka,
    pattern: topic,
    position: `partition ${partition}, offset ${offset}`,
    headers: () => Object.entries(headers ?? {}),
    async settle(verdict, handlerRan) {
      if (verdict === 'again') return;
      // A handler that commits by hand has had no chance to for a duplicate.
      const offsets = handlerRan
        ? byHand!
        : [{ topic, partition, offset: String(BigInt(offset) + 1n) }];
      byHand = undefined;
      if (offsets.length > 0) await consumer?.commitOffsets(offsets);
    },
  };
}

function natsDelivery(context: NatsContext): Delivery {
  const delivery: Delivery = {
    pattern: context.getSubject(),
    headers: () => [...(context.getHeaders() ?? [])],
    get id() {
      return headerOf(delivery, 'Nats-Msg-Id');
    },
  };
  return delivery;
}
