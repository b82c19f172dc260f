import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../core/async.js';
import type { KafkaContext, RmqContext } from './delivery.js';
import type { Receipt } from './receipt.js';

/** From best to worst: when handlers of one delivery disagree, the worst wins. */
export const VERDICTS = ['done', 'drop', 'again'] as const;
export type Verdict = (typeof VERDICTS)[number];

/** A broker that keeps a message until it is acknowledged. */
export interface Broker<Context extends object = object> {
  /** Why the server's settings could lose a message, if they could. */
  problem(hasDeadLetterHook: boolean): string | undefined;
  /** Whether the sender waits for a reply, and so hears of a failure. */
  isRequest(context: Context): boolean;
  /** A context for one handler, through which nothing can be acknowledged early. */
  holdBack(context: Context, receipt: Receipt): Context;
  settle(context: Context, verdict: Verdict): Promise<void>;
}

interface RmqServer {
  noAck: boolean;
  queueOptions: { deadLetterExchange?: string; arguments?: Record<string, unknown> };
}

interface KafkaServer {
  groupId: string;
  options: { run?: { autoCommit?: boolean } };
}

/** RabbitMQ redelivers at once, so a failing message would otherwise spin. */
const REQUEUE_PAUSE_MS = 500;

/** Goes by the server's members, because an app can give a server any `transportId`. */
export function brokerOf(server: object, stopping: AbortSignal): Broker | undefined {
  if ('queueOptions' in server) return rabbitMq(server as RmqServer, stopping);
  if ('groupId' in server) return kafka(server as KafkaServer);
  return undefined;
}

function rabbitMq({ noAck, queueOptions }: RmqServer, stopping: AbortSignal): Broker<RmqContext> {
  const exchange =
    queueOptions.deadLetterExchange ?? queueOptions.arguments?.['x-dead-letter-exchange'];
  return {
    problem(hasDeadLetterHook) {
      if (noAck) return 'RabbitMQ would forget each message before its commit. Set noAck: false.';
      if (hasDeadLetterHook || exchange !== undefined) return undefined;
      return (
        'RabbitMQ would discard a message that can never succeed. ' +
        'Set queueOptions.deadLetterExchange, or "onDeadLetter".'
      );
    },
    isRequest(context) {
      const { replyTo, correlationId } = context.getMessage().properties;
      return !!replyTo && !!correlationId;
    },
    holdBack(context, receipt) {
      const reject = (requeue = true): void => void (receipt.rejection ??= { requeue });
      return withMethodsOf(context, context.getChannelRef(), {
        ack: ignore,
        ackAll: ignore,
        nack: (_: object, _all?: boolean, requeue?: boolean) => reject(requeue),
        nackAll: reject,
        reject: (_: object, requeue?: boolean) => reject(requeue),
      });
    },
    async settle(context, verdict) {
      const [channel, message] = [context.getChannelRef(), context.getMessage()];
      if (verdict === 'done') return channel.ack(message);
      if (verdict === 'drop') return channel.nack(message, false, false);
      await sleep(REQUEUE_PAUSE_MS);
      // It would come straight back here. Closing the channel returns it to the queue as well.
      if (!stopping.aborted) channel.nack(message, false, true);
    },
  };
}

function kafka({ options }: KafkaServer): Broker<KafkaContext> {
  return {
    problem: (hasDeadLetterHook) =>
      hasDeadLetterHook
        ? undefined
        : 'Kafka has no place for a message that can never succeed. Set "onDeadLetter".',
    isRequest(context) {
      const { headers } = context.getMessage();
      return !!headers?.kafka_replyTopic && !!headers.kafka_correlationId;
    },
    holdBack: (context) =>
      withMethodsOf(context, context.getConsumer(), { commitOffsets: () => Promise.resolve() }),
    async settle(context, verdict) {
      // Otherwise kafkajs commits the offset itself, unless the handler fails.
      if (verdict === 'again' || options.run?.autoCommit !== false) return;
      const offset = String(BigInt(context.getMessage().offset) + 1n);
      const [topic, partition] = [context.getTopic(), context.getPartition()];
      await context.getConsumer().commitOffsets([{ topic, partition, offset }]);
    },
  };
}

/** A copy of one of Nest's contexts, in which `member` has some of its methods replaced. */
function withMethodsOf<T extends object>(context: T, member: object, methods: object): T {
  const view = new Proxy(member, {
    get(_, name) {
      const value: unknown = Reflect.get(Object.hasOwn(methods, name) ? methods : member, name);
      return typeof value === 'function' ? (value.bind(member) as unknown) : value;
    },
  });
  const args = (context as { args: unknown[] }).args.map((arg) => (arg === member ? view : arg));
  const copy = Object.create(Object.getPrototypeOf(context) as object) as T;
  return Object.assign(copy, context, { args });
}
