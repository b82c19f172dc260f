import { isUtf8 } from 'node:buffer';
import { invalidKey } from '../core/identity.js';

// Nest's contexts are told apart by their methods, since @nestjs/microservices is an optional peer.

export interface RmqContext {
  getPattern(): string;
  getMessage(): {
    properties: { messageId?: string; replyTo?: string; correlationId?: string; headers?: object };
  };
  getChannelRef(): {
    ack(message: object): void;
    nack(message: object, all: boolean, requeue: boolean): void;
  };
}

export interface KafkaContext {
  getTopic(): string;
  getPartition(): number;
  getMessage(): { offset: string; headers?: Record<string, unknown> };
  getConsumer(): { commitOffsets(offsets: object[]): Promise<void> };
}

interface NatsContext {
  getSubject(): string;
  getHeaders(): Iterable<[string, string[]]> | undefined;
}

interface OtherContext {
  getPattern?(): string;
  getTopic?(): string;
  getChannel?(): string;
  getMetadata?(): object | undefined;
}

/** What a transport says about one message, besides its payload. */
export interface Delivery {
  /** The subject, topic or pattern that it came by. */
  pattern?: string;
  /** Where to find it again, for the log. */
  position?: string;
  headers: [name: string, value: unknown][];
  /** The broker's own id. */
  id?(): unknown;
}

export function deliveryOf(context: object): Delivery {
  if ('getChannelRef' in context) return rabbitDelivery(context as RmqContext);
  if ('getPartition' in context) return kafkaDelivery(context as KafkaContext);
  if ('getSubject' in context) return natsDelivery(context as NatsContext);
  const other: OtherContext = context;
  return {
    pattern: other.getPattern?.() ?? other.getTopic?.() ?? other.getChannel?.(),
    headers: Object.entries(other.getMetadata?.() ?? {}),
  };
}

export function headerOf({ headers }: Delivery, name: string): unknown {
  const wanted = name.toLowerCase();
  const values = headers.flatMap(([other, value]) => (other.toLowerCase() === wanted ? value : []));
  if (values.length > 1) throw invalidKey('was sent more than once');
  // Bytes that are not UTF-8 stay bytes and are refused: decoding could make two ids one.
  return Buffer.isBuffer(values[0]) && isUtf8(values[0]) ? values[0].toString() : values[0];
}

function rabbitDelivery(context: RmqContext): Delivery {
  const { messageId, headers } = context.getMessage().properties;
  return {
    pattern: context.getPattern(),
    headers: Object.entries(headers ?? {}),
    id: () => messageId || undefined,
  };
}

function kafkaDelivery(context: KafkaContext): Delivery {
  const { offset, headers } = context.getMessage();
  return {
    pattern: context.getTopic(),
    position: `partition ${context.getPartition()}, offset ${offset}`,
    headers: Object.entries(headers ?? {}),
  };
}

function natsDelivery(context: NatsContext): Delivery {
  const delivery: Delivery = {
    pattern: context.getSubject(),
    headers: [...(context.getHeaders() ?? [])],
    id: () => headerOf(delivery, 'Nats-Msg-Id'),
  };
  return delivery;
}

/** A `KafkaRetriableException`, the one exception that Nest's filter passes on as it is. */
export function asksForRedelivery(error: unknown): boolean {
  return error instanceof Error && (error as { getError?(): unknown }).getError?.() === error;
}
