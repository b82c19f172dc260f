import { Body, Controller, HttpException, Inject, Injectable, Post } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { IdempotencyService, Idempotent, Resumable } from 'nestjs-idempotency-keys';
import { Column, Entity, PrimaryGeneratedColumn, type Repository } from 'typeorm';

@Entity('orders')
export class Order {
  @PrimaryGeneratedColumn() id!: number;
  @Column('int') amount!: number;
  @Column('text', { default: 'pending' }) status!: 'pending' | 'paid' | 'cancelled' | 'disputed';
  @Column('text', { nullable: true }) chargeId!: string | null;
}

export type CreateOrder = Pick<Order, 'amount'>;

export interface Charge {
  id: string;
  declined: boolean;
  /** Where the cardholder must confirm the charge, if the bank asks for that. */
  redirectUrl?: string;
}

export abstract class Processor {
  abstract charge(order: Order, key: string): Promise<Charge>;
  abstract findCharge(key: string): Promise<Charge | undefined>;
}

@Injectable()
export class CheckoutService {
  constructor(
    @Inject(IdempotencyService) private readonly idempotency: IdempotencyService,
    @InjectRepository(Order) private readonly orders: Repository<Order>,
    @Inject(Processor) private readonly processor: Processor,
  ) {}

  @Resumable('checkout') // finishes even if the client never comes back
  async checkout(dto: CreateOrder): Promise<Order> {
    const { idempotency, orders, processor } = this;
    const undo = ({ id }: Order): unknown => orders.update(id, { status: 'cancelled' });
    const order = await idempotency.step('order', () => orders.save(dto), { undo });
    const charge = await idempotency.step('charge', ({ key }) => processor.charge(order, key));
    if (charge.declined) throw new HttpException('The card was declined.', 402); // runs the undo
    return this.markPaid(order.id, charge.id); // commits with the answer
  }

  async markPaid(id: number, chargeId: string): Promise<Order> {
    await this.orders.update(id, { chargeId });
    await this.orders.update({ id, status: 'pending' }, { status: 'paid' });
    return this.orders.findOneByOrFail({ id });
  }
}

@Controller()
export class OrdersController {
  constructor(@Inject(CheckoutService) private readonly service: CheckoutService) {}

  @Post('orders')
  @Idempotent()
  create(@Body() { amount }: CreateOrder): Promise<Order> {
    return this.service.checkout({ amount });
  }
}
