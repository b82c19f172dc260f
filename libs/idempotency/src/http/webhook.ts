import type { Key } from '../core/identity.js';
import type { FromContext, IdempotentOptions } from '../core/options.js';

export interface WebhookOptions {
  /** A stable name for the sender. Two routes that must each see an event need two names. */
  provider: string;
  eventId: FromContext<Key | null | undefined>;
}

/** Options for `@Idempotent()` on a webhook. Check the signature in a guard: guards always run. */
export function webhook({ provider, eventId }: WebhookOptions): IdempotentOptions {
  if (!provider || typeof eventId !== 'function') {
    throw new TypeError('webhook() needs a name as "provider" and a function as "eventId".');
  }
  return {
    consumer: provider,
    key: eventId,
    required: true,
    // Redeliveries may differ in counters and timestamps; the id alone names the event.
    fingerprint: () => null,
    // Providers redeliver until they see a success.
    storeIf: () => false,
  };
}
