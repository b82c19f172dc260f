import { Body, Controller, Post } from '@nestjs/common';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';

interface Order {
  id: number;
  amount: number;
  chargeId?: string;
}

type CreateOrder = Pick<Order, 'amount'>;

@Controller()
export class OrdersController {
  constructor(
    private readonly idempotency: IdempotencyService,
    private readonly orders: Repository<Order>,
    private readonly processor: { charge(order: Order, key: string): Promise<{ id: string }> },
  ) {}

  @Post('orders')
  @Idempotent()
  async checkout(@Body() dto: CreateOrder): Promise<Order> {
    const { idempotency, orders, processor } = this; // idempotency: an injected IdempotencyService
    const order = await idempotency.step('order', () => orders.save(dto));
    const charge = await idempotency.step('charge', ({ key }) => processor.charge(order, key));
    return orders.save({ ...order, chargeId: charge.id }); // commits with the answer
  }
}
