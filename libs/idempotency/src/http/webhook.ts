import { type Key, keyText } from '../core/identity.js';
import type { FromContext, IdempotentOptions } from '../core/options.js';

export interface WebhookOptions {
  /** A stable name for the sender. Two routes that must each see an event need two names. */
  provider: string;
  eventId: FromContext<Key | null | undefined>;
  /** Picks out the sender's check of the URL, which has no id. It runs each time, and is not stored. */
  isHandshake?: FromContext<boolean>;
}

/** Redeliveries may differ in counters and timestamps; the id alone names the event. */
const anyDelivery = (): null => null;

/** Options for `@Idempotent()` on a webhook. Check the signature in a guard: guards always run. */
export function webhook({ provider, eventId, isHandshake }: WebhookOptions): IdempotentOptions {
  if (!provider || typeof eventId !== 'function') {
    throw new TypeError('webhook() needs a name as "provider" and a function as "eventId".');
  }
  if (isHandshake !== undefined && typeof isHandshake !== 'function') {
    throw new TypeError('webhook(): "isHandshake" must be a function.');
  }
  return {
    consumer: provider,
    // keyText() refuses any other request without an id, or a wrong eventId would protect nothing.
    key: isHandshake
      ? async (context) => ((await isHandshake(context)) ? null : keyText(await eventId(context)))
      : eventId,
    required: !isHandshake,
    fingerprint: anyDelivery,
    vary: [],
    // Providers redeliver until they see a success.
    storeIf: () => false,
  };
}

export function isWebhook(options: IdempotentOptions): boolean {
  return options.fingerprint === anyDelivery;
}
