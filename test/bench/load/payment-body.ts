import { randomBytes } from 'node:crypto';

const item = (quantity) => ({ sku: randomBytes(12).toString('hex'), quantity, giftWrap: false });

/** A payment, with as many line items as fill about `bodyBytes`. The answer repeats them. */
export function paymentBody({ bodyBytes: bytes = 0, waitMs }) {
  const length = Math.round(bytes / (JSON.stringify(item(1)).length + 1));
  const items = Array.from({ length }, (_, index) => item(1 + (index % 9)));
  return Buffer.from(JSON.stringify({ amount: 1999, currency: 'EUR', items, waitMs }));
}
