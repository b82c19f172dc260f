import { invalidKey } from '../core/identity.js';

// Nest's contexts are told apart by their methods, since @nestjs/microservices is an optional peer.

export interface RmqMessage {
  content: Buffer;
  fields: { consumerTag: string; redelivered: boolean; routingKey: string };
  properties: {
    messageId?: string;
    replyTo?: string;
    correlationId?: string;
    headers?: Record<string, unknown>;
  };
}

/** amqplib's `ConfirmChannel`. */
export interface RmqChannel {
  connection: { serverProperties: { version: string } };
  ack(message: object): void;
  nack(message: object, all: boolean, requeue: boolean): void;
  reject(message: object, requeue: boolean): void;
  checkExchange(name: string): Promise<unknown>;
  checkQueue(name: string): Promise<unknown>;
  close(): Promise<void>;
  cancel(consumerTag: string): Promise<unknown>;
  sendToQueue(queue: string, body: Buffer, options: object, done: (error: unknown) => void): void;
  once(event: 'close' | 'error', listener: () => void): void;
}

export interface RmqContext {
  getPattern(): string;
  getMessage(): RmqMessage;
  getChannelRef(): RmqChannel;
}

export interface KafkaMessage {
  offset: string;
  key?: unknown;
  headers?: Record<string, unknown>;
}

export interface KafkaContext {
  getTopic(): string;
  getPartition(): number;
  getMessage(): KafkaMessage;
  getHeartbeat(): () => Promise<void>;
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
export interface Envelope {
  /** The subject, topic or pattern that it came by. */
  pattern?: string;
  /** Where to find it again, for the log. */
  position?: string;
  headers: [name: string, value: unknown][];
  /** The broker's own id. */
  id?(): unknown;
  /** The bytes behind the text that a key function can read. */
  undecoded?: Buffer[];
}

/** Each Kafka message as it arrived, by what Nest's parser made of it: the parser loses bytes. */
export const unparsed = new WeakMap<object, KafkaMessage>();

export function envelopeOf(context: object): Envelope {
  if ('getChannelRef' in context) return rabbitEnvelope(context as RmqContext);
  if ('getPartition' in context) return kafkaEnvelope(context as KafkaContext);
  if ('getSubject' in context) return natsEnvelope(context as NatsContext);
  const other: OtherContext = context;
  return {
    pattern: other.getPattern?.() ?? other.getTopic?.() ?? other.getChannel?.(),
    headers: Object.entries(other.getMetadata?.() ?? {}),
  };
}

export function headerOf({ headers }: Envelope, name: string): unknown {
  const wanted = name.toLowerCase();
  const values = headers.flatMap(([other, value]) => (other.toLowerCase() === wanted ? value : []));
  if (values.length > 1) throw invalidKey('was sent more than once');
  return values[0];
}

function rabbitEnvelope(context: RmqContext): Envelope {
  const { messageId, headers } = context.getMessage().properties;
  return {
    pattern: context.getPattern(),
    headers: Object.entries(headers ?? {}),
    id: () => messageId || undefined,
  };
}

function kafkaEnvelope(context: KafkaContext): Envelope {
  const message = context.getMessage();
  const { offset, key, headers = {} } = unparsed.get(message) ?? message;
  return {
    pattern: context.getTopic(),
    position: `partition ${context.getPartition()}, offset ${offset}`,
    headers: Object.entries(headers),
    undecoded: [key, ...Object.values(headers).flat()].filter((value) => Buffer.isBuffer(value)),
  };
}

function natsEnvelope(context: NatsContext): Envelope {
  const envelope: Envelope = {
    pattern: context.getSubject(),
    headers: [...(context.getHeaders() ?? [])],
    id: () => headerOf(envelope, 'Nats-Msg-Id'),
  };
  return envelope;
}

/** A `KafkaRetriableException`, the one exception that Nest's filter passes on as it is. */
export function asksForRedelivery(error: unknown): boolean {
  return error instanceof Error && (error as { getError?(): unknown }).getError?.() === error;
}

/** An `RpcException` that does not ask for a redelivery. */
export function isRpcRefusal(error: unknown): boolean {
  return 'getError' in Object(error) && !asksForRedelivery(error);
}
