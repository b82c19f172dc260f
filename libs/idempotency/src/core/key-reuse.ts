import { IdempotencyException } from './exception.js';
import { logger } from './log.js';

/** What a retry is compared by. */
export interface Comparison {
  /** Stored with the answer. */
  fingerprint: Buffer;
  /** What an earlier format, or an instance with the other setting of `vary`, would have stored. */
  alternative?: Buffer;
  /** What the fingerprint covers, in words. Default: the payload. */
  covers?: string;
}

/** The response does not tell the client when the key was used. The message and the log do. */
export class KeyReused extends IdempotencyException {
  constructor(
    readonly firstUsedAt: Date | undefined,
    covers = 'payload',
  ) {
    super('idempotency_key_reused');
    const when = firstUsedAt ? ` It was first used at ${firstUsedAt.toISOString()}.` : '';
    this.message += `${when} What may differ: ${covers}.`;
  }
}

export function assertSameRequest(request: Comparison, stored: Buffer, firstUsedAt?: Date): void {
  if (stored.equals(request.fingerprint)) return;
  if (!request.alternative?.equals(stored)) throw new KeyReused(firstUsedAt, request.covers);
  logger.warn(
    'A request was taken for a retry, although only one of the two tries was compared by "vary". ' +
      'This is expected for a key from before an upgrade or a change of that option.',
  );
}
