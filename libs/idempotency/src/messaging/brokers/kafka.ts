import type { KafkaContext } from '@nestjs/microservices';
import type { Envelope } from '../message.js';
import type { Broker, Delivery, Deserializer } from './broker.js';
import { replacing, withMethodsOf } from './broker.js';

type KafkaMessage = Pick<ReturnType<KafkaContext['getMessage']>, 'offset' | 'key' | 'headers'>;

export interface KafkaServer {
  options: { run?: { autoCommit?: boolean } };
  parser: { parse(message: KafkaMessage): KafkaMessage };
  deserializer: Deserializer;
}

/** kafkajs skips the heartbeats that come sooner than its own `heartbeatInterval`. */
const HEARTBEAT_MS = 500;
const NEEDS_HOOK = 'Kafka has no place for a message that can never succeed. Set "onDeadLetter".';

/** Each Kafka message as it arrived, by what Nest's parser made of it: the parser loses bytes. */
const unparsed = new WeakMap<object, KafkaMessage>();

export function kafkaEnvelope(context: KafkaContext): Envelope {
  const message = context.getMessage();
  const { offset, key, headers = {} } = unparsed.get(message) ?? message;
  return {
    pattern: context.getTopic(),
    position: `partition ${context.getPartition()}, offset ${offset}`,
    headers: Object.entries(headers),
    undecoded: [key, ...Object.values(headers).flat()].filter((value) => Buffer.isBuffer(value)),
  };
}

/** Retries happen in place: a throw would soon make kafkajs restart, and the group rebalance. */
export class Kafka implements Broker<KafkaContext> {
  readonly queue = { problem: (hasHook: boolean) => (hasHook ? undefined : NEEDS_HOOK) };

  constructor(private readonly server: KafkaServer) {
    const { parser } = server;
    const parse = parser.parse.bind(parser);
    parser.parse = (message) => {
      // The parser of an older Nest decodes the headers in place.
      const parsed = parse({ ...message, headers: { ...message.headers } });
      unparsed.set(parsed, message);
      return parsed;
    };
  }

  isRequest(context: KafkaContext): boolean {
    const { headers } = context.getMessage();
    return !!headers?.kafka_replyTopic && !!headers.kafka_correlationId;
  }

  deferAcks(context: KafkaContext): KafkaContext {
    return withMethodsOf(context, context.getConsumer(), {
      commitOffsets: () => Promise.resolve(),
    });
  }

  track(context: KafkaContext, abort: (reason: unknown) => void): Delivery<KafkaContext> {
    const { parser, deserializer, options } = this.server;
    const [topic, partition] = [context.getTopic(), context.getPartition()];
    const message = context.getMessage();
    // kafkajs sends none while a message is being handled. One fails when the group rebalances.
    const heartbeats = setInterval(() => void context.getHeartbeat()().catch(abort), HEARTBEAT_MS);
    return {
      attempts: 0,
      maxAttempts: Infinity,
      isLastChance: false,
      redelivers: false,
      async fresh() {
        const parsed = parser.parse(unparsed.get(message)!);
        const { data } = await deserializer.deserialize(parsed, { channel: topic });
        return [data, replacing(context, message, parsed)];
      },
      async settle(verdict) {
        clearInterval(heartbeats);
        if (verdict === 'wait' || verdict === 'retry') return;
        // Otherwise kafkajs commits the offset itself, unless the handler fails.
        if (options.run?.autoCommit !== false) return;
        const offset = String(BigInt(message.offset) + 1n);
        await context.getConsumer().commitOffsets([{ topic, partition, offset }]);
      },
    };
  }
}
