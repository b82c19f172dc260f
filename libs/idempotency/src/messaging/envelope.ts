import type { KafkaContext } from '@nestjs/microservices';
import { invalidKey } from '../core/identity.js';
import { kafkaEnvelope } from './brokers/kafka.js';
import { rabbitEnvelope, type RmqContext } from './brokers/rabbitmq.js';
import type { Envelope } from './message.js';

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

/** Tells Nest's contexts apart by their methods, since @nestjs/microservices is an optional peer. */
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
