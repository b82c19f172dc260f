import type { ModulesContainer } from '@nestjs/core';
import type { Observable } from 'rxjs';
import type { Engine } from '../core/engine.js';
import { cannotProtect } from '../transport/handler.js';
import { metadata, NEST } from '../transport/metadata.js';
import { type Broker, brokerOf } from './brokers.js';
import type { Consumer } from './consumer.js';
import { type Listener, type Receiver, Settlement } from './settlement.js';

/** `Transport.RMQ` and `Transport.KAFKA` in @nestjs/microservices, an optional peer. */
const BROKER_TRANSPORTS: unknown[] = [5, 6];

interface Server {
  listen(callback: (error?: unknown) => void): unknown;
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
): void {
  const registry = modules as { getRpcTargetRegistry?(): Observable<Server> };
  if (!registry.getRpcTargetRegistry) return assertNoBroker(consumers);
  registry.getRpcTargetRegistry().subscribe((server) => {
    const broker = brokerOf(server, engine.stopping);
    if (!broker) return;
    const listen = server.listen.bind(server);
    server.listen = (callback) => {
      try {
        wrapListeners(server.getHandlers(), broker, engine, consumers);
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

function wrapListeners(
  listeners: Map<unknown, Listener>,
  broker: Broker,
  engine: Engine,
  consumers: Consumer[],
): void {
  for (const [pattern, head] of listeners) {
    const receivers = receiversOf(head, consumers);
    if (!receivers.some(({ consumer }) => consumer)) continue;
    for (const { consumer } of receivers) {
      const problem = consumer && broker.problem(!!consumer.options.onDeadLetter);
      if (problem) throw cannotProtect(consumer.handler.label, problem);
    }
    // Unchained, each handler has a context, a request scope and an ending of its own.
    for (const { listener } of receivers) listener.next = undefined;
    const settling: Listener = (data, context) =>
      new Settlement(engine, broker, receivers, data, context).run();
    listeners.set(pattern, Object.assign(settling, head));
  }
}

/** Nest chains the event handlers of one pattern, and tags each with its decorator's `extras`. */
function receiversOf(listener: Listener, consumers: Consumer[]): Receiver[] {
  const { extras, isEventHandler, next } = listener;
  const consumer = consumers.find(
    ({ handler }) => metadata(NEST.extras, handler.method) === extras,
  );
  return [{ listener, consumer }, ...(isEventHandler && next ? receiversOf(next, consumers) : [])];
}
