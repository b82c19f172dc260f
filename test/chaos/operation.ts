import type { Answer, Call } from '../../apps/demo/src/api-client.js';
import { sign, SIGNATURE_HEADER } from '../../apps/payments/src/webhooks/signature.js';
import { WEBHOOK_SECRET } from './fleet.js';

/** One thing that a client wants done once, and every final answer that it got. */
export interface Operation {
  kind: 'payment' | 'refund' | 'settlement' | 'tip';
  /** The reference of the payment that it makes or changes. */
  reference: string;
  /** The key that the library knows it by. */
  key: string;
  call: Call;
  answers: Answer[];
  /** Whether any try ended without a final answer. */
  metTrouble?: boolean;
}

export function settlement(id: string, chargeId: string, secret = WEBHOOK_SECRET): Call {
  const body = { id, type: 'charge.settled', chargeId };
  return signed({ path: '/webhooks/processor', body }, secret);
}

/** A signature grows old, so each try of a webhook needs a new one. */
export function signed(call: Call, secret = WEBHOOK_SECRET): Call {
  return { ...call, headers: { [SIGNATURE_HEADER]: sign(secret, JSON.stringify(call.body)) } };
}
