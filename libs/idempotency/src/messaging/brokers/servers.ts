import type { ModulesContainer } from '@nestjs/core';
import type { Observable } from 'rxjs';
import type { Engine } from '../../core/engine.js';
import { cannotProtect, type Handler } from '../../transport/handler.js';
import { metadata, NEST } from '../../transport/metadata.js';
import { type Consumer, isEventHandler } from '../consumer.js';
import { watchGuards } from './guard-watch.js';
import { Inbox } from './inbox.js';
import { Kafka, type KafkaServer } from './kafka.js';
import { RabbitMq, type RmqServer } from './rabbitmq.js';
import type { Listener, Subscriber } from './run-handler.js';

/** `Transport.RMQ` and `Transport.KAFKA` in @nestjs/microservices, an optional peer. */
const BROKER_TRANSPORTS: unknown[] = [5, 6];

interface Server {
  listen(callback: (error?: unknown) => void): unknown;
  close(): unknown;
  getHandlers(): Map<unknown, Listener>;
}

/**
 * Answers RabbitMQ and Kafka for every message that a consumer gets. This happens at the server,
 * since an interceptor sees neither guards, nor exception filters, nor the message's other handlers.
 */
export function settleBrokerMessages(
  modules: ModulesContainer,
  engine: Engine,
  consumers: Consumer[],
  handlers: Handler[],
): void {
  if (consumers.length === 0) return;
  const registry = modules as { getRpcTargetRegistry?(): Observable<Server> };
  if (!registry.getRpcTargetRegistry) return assertNoBroker(consumers);
  // An undecorated event handler can share its messages with a consumer.
  const watched = [...consumers.map(({ handler }) => handler), ...handlers.filter(isEventHandler)];
  watched.forEach(watchGuards);
  registry.getRpcTargetRegistry().subscribe((server) => {
    // Goes by the server's members, because an app can give a server any `transportId`.
    if (!('queueOptions' in server || 'groupId' in server)) return;
    const listen = server.listen.bind(server);
    server.listen = (callback) => {
      try {
        wrapListeners(server, engine, consumers);
      } catch (error) {
        return callback(error);
      }
      server.listen = listen;
      return listen(callback);
    };
  });
}

function assertNoBroker(consumers: Consumer[]): void {
  const exposed = consumers.find(
    ({ transport }) => typeof transport !== 'number' || BROKER_TRANSPORTS.includes(transport),
  );
  if (!exposed) return;
  const why =
    'acknowledging RabbitMQ and Kafka after the commit needs Nest 11.1.4 or later. Name the ' +
    "handler's transport if it is another, or call IdempotencyService.run() and acknowledge after it.";
  throw cannotProtect(exposed.handler.label, why);
}

function openInbox(server: Server, engine: Engine): Inbox {
  const either = server as Server & RmqServer & KafkaServer;
  const inbox = new Inbox(engine, new ('queueOptions' in server ? RabbitMq : Kafka)(either));
  const close = server.close.bind(server);
  server.close = () => inbox.close(close);
  return inbox;
}

/** Leaves a server alone if no consumer listens on it. */
function wrapListeners(server: Server, engine: Engine, consumers: Consumer[]): void {
  const listeners = server.getHandlers();
  let opened: Inbox | undefined;
  for (const [pattern, head] of listeners) {
    const chain = chainOf(head);
    // Nest tags each listener with its decorator's `extras`.
    const owners = chain.map(({ extras }) =>
      consumers.find(({ handler }) => metadata(NEST.extras, handler.method) === extras),
    );
    const first = owners.find((consumer) => consumer);
    if (!first) continue;
    const inbox = (opened ??= openInbox(server, engine));
    const subscribers = chain.map((listener, index): Subscriber => {
      const consumer = owners[index] ?? first;
      const problem = inbox.broker.queue.problem(!!consumer.options.onDeadLetter);
      if (problem) throw cannotProtect(consumer.handler.label, problem);
      return { listener, consumer, isDecorated: !!owners[index] };
    });
    // Unchained, each handler has a context, a request scope and an ending of its own.
    for (const listener of chain) listener.next = undefined;
    const settling: Listener = (data, context) => inbox.receive(subscribers, [data, context]);
    listeners.set(pattern, Object.assign(settling, head));
  }
}

/** Nest chains the event handlers of one pattern. */
function chainOf(listener: Listener): Listener[] {
  return [listener, ...(listener.isEventHandler && listener.next ? chainOf(listener.next) : [])];
}
