import type { IdempotencyService } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';
import type { Order, Processor } from './checkout.js';

declare const orders: Repository<Order>;
declare const processor: Processor;
declare const bank: {
  transfer(amount: number, reference: string): Promise<string>;
  findTransfer(reference: string): Promise<string | undefined>;
};
declare const fraud: { score(order: Order): Promise<number> };

export async function payOut(idempotency: IdempotencyService, amount: number): Promise<string> {
  const transferId = await idempotency.step('transfer', ({ key }) => bank.transfer(amount, key), {
    recover: async ({ key }) => (await bank.findTransfer(key)) ?? bank.transfer(amount, key),
  });
  return transferId;
}

export async function versioned(idempotency: IdempotencyService, amount: number): Promise<void> {
  const order = await idempotency.step('order', async () => ({
    ...(await orders.save({ amount })),
    needsScore: true,
  }));
  if (order.needsScore) await idempotency.step('score', () => fraud.score(order));
  await idempotency.step('charge', ({ key }) => processor.charge(order, key));
}
