import { Body, Controller, ForbiddenException, Post } from '@nestjs/common';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';

interface Order {
  id: number;
  cardId: number;
  amount: number;
  chargeId?: string;
}

declare const orders: Repository<Order>;
declare const cards: Repository<{ id: number; wrongPins: number }>;
declare const processor: { charge(amount: number, key: string): Promise<string> };
declare const mailer: { sendReceipt(order: Order): Promise<void> };
declare function pinIsRight(order: Order): boolean;

@Controller('orders')
export class OrdersController {
  constructor(private readonly idempotency: IdempotencyService) {}

  @Post()
  @Idempotent({ storeIf: ({ status }) => status < 500 })
  async pay(@Body() order: Order): Promise<Order> {
    if (!pinIsRight(order)) {
      await this.idempotency.outsideTransaction(() =>
        cards.increment({ id: order.cardId }, 'wrongPins', 1),
      );
      throw new ForbiddenException();
    }
    const chargeId = await processor.charge(order.amount, this.idempotency.deriveKey('charge'));
    const paid = await orders.save({ ...order, chargeId });
    this.idempotency.afterCommit(() => mailer.sendReceipt(paid));
    return paid;
  }
}

export async function importOrder(idempotency: IdempotencyService, order: Order): Promise<string> {
  const { result, replayed } = await idempotency.run(
    { clientId: 'partner-7', key: order.id, payload: order },
    () => orders.save(order),
  );
  return `${result.id} ${replayed ? 'was there already' : 'is new'}`;
}
