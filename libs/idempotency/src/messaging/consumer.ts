import { isDeepStrictEqual } from 'node:util';
import { type Limits, limitsOf } from '../core/limits.js';
import type { IdempotentOptions, SharedOptions } from '../core/options.js';
import { cannotProtect, type Handler } from '../transport/handler.js';
import { metadata, NEST } from '../transport/metadata.js';

/** `PatternHandler.EVENT` in @nestjs/microservices, an optional peer. */
const EVENT_HANDLER = 2;

export interface Consumer {
  handler: Handler;
  /** The scope of its keys. */
  name: string;
  /** The decorator's own: the module's `key`, `clientId` and the like are written for HTTP. */
  options: IdempotentOptions;
  limits: Limits;
  isEvent: boolean;
  /** Absent if it listens on every transport. */
  transport?: number | symbol;
}

export function describeConsumers(handlers: Handler[], defaults: SharedOptions): Consumer[] {
  const consumers = handlers
    .filter(({ isMessageHandler, options }) => isMessageHandler && options)
    .map((handler) => describeConsumer(handler, defaults));
  for (const consumer of consumers) {
    const namesake = consumers.find((other) => other !== consumer && shareKeys(consumer, other));
    if (!namesake) continue;
    const why =
      `${namesake.handler.label} has the same name, so only one of the two would get to run. ` +
      'Give each its own "consumer".';
    throw cannotProtect(consumer.handler.label, why);
  }
  return consumers;
}

function describeConsumer(handler: Handler, defaults: SharedOptions): Consumer {
  const { onDeadLetter, maxAttempts } = defaults;
  const options = { onDeadLetter, maxAttempts, ...handler.options };
  const name = options.consumer;
  if (name === undefined) {
    // No default is safe: two services on one database can share a class name, and so their keys.
    const earlier = typeof options.clientId === 'string' ? options.clientId : handler.label;
    const why =
      'a message handler needs a "consumer": a fixed name that no other service on this store ' +
      `uses. To keep the keys that version 0.2 stored, set consumer: ${JSON.stringify(earlier)}.`;
    throw cannotProtect(handler.label, why);
  }
  return {
    handler,
    name,
    options,
    limits: limitsOf({ ...defaults, ...options }, true),
    isEvent: isEventHandler(handler),
    transport: metadata(NEST.transport, handler.method),
  };
}

export function isEventHandler({ method }: Handler): boolean {
  return metadata(NEST.handlerType, method) === EVENT_HANDLER;
}

/** Sharing a name is deliberate across transports, or across patterns. */
function shareKeys(a: Consumer, b: Consumer): boolean {
  if (a.name !== b.name || (a.transport ?? b.transport) !== (b.transport ?? a.transport)) {
    return false;
  }
  const [ours, theirs] = [a, b].map(({ handler }) =>
    metadata<unknown[]>(NEST.patterns, handler.method)!,
  );
  return ours.some((pattern) => theirs.some((other) => isDeepStrictEqual(pattern, other)));
}
