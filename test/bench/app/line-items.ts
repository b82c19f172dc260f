import { randomBytes } from 'node:crypto';

const item = (quantity) => ({ sku: randomBytes(12).toString('hex'), quantity, giftWrap: false });

/** As many line items as fill about `bytes` of JSON. */
export function lineItems(bytes) {
  const length = Math.ceil(bytes / (JSON.stringify(item(1)).length + 1));
  return Array.from({ length }, (_, index) => item(1 + (index % 9)));
}
