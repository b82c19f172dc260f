import type { ModulesContainer } from '@nestjs/core';
import type { Observable } from 'rxjs';
import type { Limits } from '../core/execution.js';
import type { IdempotentOptions, SharedOptions } from '../idempotency.options.js';
import { cannotProtect, type Handler } from '../setup/find-handlers.js';
import { metadata, NEST } from '../setup/metadata.js';
import { limitsOf } from '../setup/validate-options.js';

/** Values of `PatternHandler` and `Transport` in @nestjs/microservices, an optional peer. */
const EVENT_HANDLER = 2;
export const TRANSPORT = { rabbitmq: 5, kafka: 6 } as const;

export interface Consumer {
  handler: Handler;
  /** The decorator's own: the module's `key`, `clientId` and the like are written for HTTP. */
  options: IdempotentOptions;
  limits: Limits;
  isEvent: boolean;
  /** The handlers, this one included, that get each message of `pattern` on `transport`. */
  receivers(pattern: string, transport: number): Handler[];
}

function patternsOf({ method }: Handler): string[] {
  const patterns = metadata<unknown[]>(NEST.patterns, method) ?? [];
  return patterns.map((pattern) => patternText(pattern));
}

/** Nest sorts the members of an object pattern, and so does this. */
function patternText(pattern: unknown): string {
  if (typeof pattern !== 'object' || pattern === null || pattern instanceof RegExp)
    return String(pattern);
  return JSON.stringify(pattern, (_, value: unknown) =>
    typeof value === 'object' && value && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => a.localeCompare(b)))
      : value,
  );
}

function listensOn({ method }: Handler, transport: unknown): boolean {
  return (metadata(NEST.transport, method) ?? transport) === transport;
}

function isEventHandler({ method }: Handler): boolean {
  return metadata(NEST.handlerType, method) === EVENT_HANDLER;
}

function nameOf({ options, label }: Handler): unknown {
  return options?.consumer ?? options?.clientId ?? label;
}

export function describeConsumers(handlers: Handler[], defaults: SharedOptions): Consumer[] {
  const listeners = handlers.filter((handler) => handler.isMessageHandler);
  return listeners.flatMap((handler) => {
    if (!handler.options) return [];
    const own = patternsOf(handler);
    const isEvent = isEventHandler(handler);
    const siblings = listeners.filter(
      (other) =>
        other !== handler &&
        isEvent &&
        isEventHandler(other) &&
        patternsOf(other).some((pattern) => own.includes(pattern)),
    );
    const namesake = siblings.find((other) => other.options && nameOf(other) === nameOf(handler));
    if (namesake) {
      const why = `${namesake.label} takes the same events under the same name. Give each its own "consumer".`;
      throw cannotProtect(handler.label, why);
    }
    const options = { onDeadLetter: defaults.onDeadLetter, ...handler.options };
    const receivers = (pattern: string, transport: number): Handler[] => {
      // With one pattern there is nothing to tell apart, and the message may have matched a wildcard.
      const gets = (other: Handler): boolean =>
        own.length === 1 || patternsOf(other).includes(pattern);
      return [handler, ...siblings.filter((other) => listensOn(other, transport) && gets(other))];
    };
    return {
      handler,
      options,
      limits: limitsOf({ ...defaults, ...options }, true),
      isEvent,
      receivers,
    };
  });
}

interface Server {
  transportId?: unknown;
  noAck?: boolean;
  listen(callback: (error?: unknown) => void): unknown;
}

/** Keeps a RabbitMQ server from listening where a message could be acknowledged before its commit. */
export function requireManualAcknowledgement(
  modules: ModulesContainer,
  consumers: Consumer[],
): void {
  const onRabbit = consumers.filter(({ handler }) => listensOn(handler, TRANSPORT.rabbitmq));
  if (onRabbit.length === 0) return;
  // Nest has listed its servers since 11.1.
  const registry = modules as { getRpcTargetRegistry?(): Observable<Server> };
  registry.getRpcTargetRegistry?.().subscribe((server) => {
    if (server.transportId !== TRANSPORT.rabbitmq) return;
    const error = onRabbit.map((consumer) => rabbitProblem(server, consumer)).find(Boolean);
    if (error) server.listen = (callback) => callback(error);
  });
}

function rabbitProblem(server: Server, consumer: Consumer): Error | undefined {
  const { handler } = consumer;
  if (server.noAck) {
    const why =
      'RabbitMQ would forget each message before its commit. Set noAck: false on the server, ' +
      "or name the handler's transport if it is meant for another.";
    return cannotProtect(handler.label, why);
  }
  const unprotected = patternsOf(handler)
    .flatMap((pattern) => consumer.receivers(pattern, TRANSPORT.rabbitmq))
    .find((other) => !other.options);
  if (!unprotected) return undefined;
  const why = `${unprotected.label} shares its RabbitMQ deliveries and could acknowledge them. Decorate that too.`;
  return cannotProtect(handler.label, why);
}
