import type { ChannelModel, ConfirmChannel, ConsumeMessage, Options } from 'amqplib';
import { ignore } from '../../core/async.js';

export interface QueueOwner {
  queue: string;
  noAck: boolean;
  queueOptions: Options.AssertQueue;
  options: { exchange?: string };
  unwrap(): { connection: ChannelModel };
}

/** The delivery limit of a quorum queue that names none, from RabbitMQ 4 on. */
const DEFAULT_LIMIT = 20;
const NOT_FOUND = 404;

/** What a server's options say about its queue. RabbitMQ's policies cannot be seen from here. */
export class RmqQueue {
  readonly hasExchange: boolean;
  private readonly settings: Record<string, string | undefined>;
  /** Where the queue sends its dead letters. */
  private readonly exchange?: string;
  private readonly routingKey?: string;

  constructor(private readonly server: QueueOwner) {
    const { queueOptions: options } = server;
    this.settings = (options.arguments ?? {}) as RmqQueue['settings'];
    this.exchange = options.deadLetterExchange ?? this.settings['x-dead-letter-exchange'];
    this.routingKey = options.deadLetterRoutingKey ?? this.settings['x-dead-letter-routing-key'];
    this.hasExchange = typeof this.exchange === 'string';
  }

  problem(hasDeadLetterHook: boolean): string | undefined {
    if (this.server.noAck) {
      return 'RabbitMQ would forget each message before its commit. Set noAck: false.';
    }
    if (this.hasExchange) return undefined;
    if (Number(this.settings['x-delivery-limit']) === 0) {
      return (
        'RabbitMQ would discard a message whose consumer crashes. ' +
        'Set queueOptions.deadLetterExchange, or an x-delivery-limit above 0.'
      );
    }
    if (hasDeadLetterHook) return undefined;
    return (
      'RabbitMQ would discard a message that can never succeed. ' +
      'Set queueOptions.deadLetterExchange, or "onDeadLetter".'
    );
  }

  async assertKeepsDeadLetters(): Promise<void> {
    const { server, exchange, routingKey = '' } = this;
    // Nest declares the server's own exchange.
    if (!this.hasExchange || (exchange && exchange === server.options.exchange)) return;
    try {
      // A failed check closes its channel. The exchange with no name routes by queue name.
      const channel = (await server.unwrap().connection.createChannel()).on('error', ignore);
      await (exchange ? channel.checkExchange(exchange) : channel.checkQueue(routingKey));
      await channel.close();
    } catch (cause) {
      if ((cause as { code?: number }).code !== NOT_FOUND) return;
      const why = exchange
        ? `the exchange "${exchange}" does not exist. Declare it, and bind a queue to it.`
        : `the queue "${routingKey}" does not exist. Declare it.`;
      throw new Error(`RabbitMQ would discard dead letters of "${server.queue}": ${why}`, {
        cause,
      });
    }
  }

  /** Only a quorum queue gives a message a delivery `count`. */
  deliveryLimit({ connection }: ConfirmChannel, count: number): number {
    const declared = Number(this.settings['x-delivery-limit']);
    if (!Number.isNaN(declared)) return declared < 0 ? Infinity : declared;
    const isQuorum = count > 0 || this.settings['x-queue-type'] === 'quorum';
    const major = parseInt(connection.serverProperties.version);
    return isQuorum && major >= 4 ? DEFAULT_LIMIT : Infinity;
  }

  /** A copy has the queue's name for a routing key, which a dead-letter exchange may not route. */
  canCopy({ fields }: ConsumeMessage): boolean {
    const hasOwnKey = this.routingKey !== undefined;
    return !this.hasExchange || hasOwnKey || fields.routingKey === this.server.queue;
  }
}
