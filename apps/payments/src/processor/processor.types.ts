/**
 * All but `tok_declined` are charged. The first time that a key is used, `tok_flaky` loses the
 * answer, `tok_slow` delays it by a second, and `tok_webhook_first` sends a webhook before it.
 */
export const TEST_CARDS = [
  'tok_approved',
  'tok_declined',
  'tok_flaky',
  'tok_slow',
  'tok_webhook_first',
] as const;

export interface ChargeRequest {
  amount: number;
  currency: string;
  card: (typeof TEST_CARDS)[number];
  reference?: string;
  /** The caller's own id, which comes back in webhooks. */
  paymentId?: string;
}

export interface RefundRequest {
  amount: number;
  chargeId: string;
}

/** What became of a charge or a refund. Money has moved only if it succeeded. */
export interface Verdict {
  status: 'succeeded' | 'declined' | 'canceled';
  /** The processor's id, if it has booked anything. */
  id: string | null;
}

export const CANCELED: Verdict = { status: 'canceled', id: null };

/** As an SDK throws it. The money may or may not have moved: only the same key can tell. */
export class ProcessorError extends Error {
  constructor(
    readonly statusCode: number,
    readonly code: string,
    message: string,
    cause?: unknown,
  ) {
    super(message, { cause });
  }
}
