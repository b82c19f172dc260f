import { Body, Controller, HttpException, Injectable, Post } from '@nestjs/common';
import { Cron } from '@nestjs/schedule';
import { IdempotencyService, Idempotent, type UnfinishedOperation } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';

interface Order {
  id: number;
  amount: number;
  status?: 'paid' | 'declined';
}
type Charge = { id: string; declined: boolean };

declare const orders: Repository<Order>;
declare const processor: {
  charge(order: Order, key: string): Promise<Charge>;
  findCharge(key: string): Promise<Charge | undefined>;
};
declare const bank: {
  transfer(amount: number, reference: string): Promise<string>;
  findTransfer(reference: string): Promise<string | undefined>;
};
declare const fraud: { score(order: Order): Promise<number> };

@Controller('orders')
export class CheckoutController {
  constructor(private readonly idempotency: IdempotencyService) {}

  @Post()
  @Idempotent()
  async checkout(@Body() { amount }: Order): Promise<Order> {
    const order = await this.idempotency.step('order', () => orders.save({ amount }));
    const charge = await this.idempotency.step('charge', ({ key }) => processor.charge(order, key));
    return orders.save({ ...order, status: charge.declined ? 'declined' : 'paid' });
  }
}

export async function decline(idempotency: IdempotencyService, order: Order): Promise<void> {
  const charge = await idempotency.step('charge', ({ key }) => processor.charge(order, key));
  if (charge.declined) {
    await idempotency.step('cancel', () => orders.update(order.id, { status: 'declined' }));
    throw new HttpException('The card was declined.', 402);
  }
}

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

@Injectable()
export class Reconciler {
  constructor(private readonly idempotency: IdempotencyService) {}

  @Cron('0 * * * *')
  async settle(): Promise<void> {
    let after: UnfinishedOperation | undefined;
    do {
      const page = await this.idempotency.unfinished({ olderThanMs: 3_600_000, after });
      for (const operation of page) {
        const { route, expiresAt, steps } = operation;
        if (route !== 'CheckoutController.checkout' || expiresAt > new Date()) continue;
        const order = steps[0].result as Order | undefined;
        const charge = steps[1] && (await processor.findCharge(steps[1].key));
        const status = charge && !charge.declined ? 'paid' : 'declined';
        if (order) await orders.update(order.id, { status });
        await this.idempotency.forget(operation);
      }
      after = page.at(-1);
    } while (after);
  }
}
