import {
  Body,
  Controller,
  type ExecutionContext,
  HttpException,
  Inject,
  Injectable,
  Post,
} from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import {
  IdempotencyService,
  Idempotent,
  Resumable,
  type UnfinishedOperation,
  webhook,
} from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';
import { CheckoutService, type CreateOrder, Order, Processor } from './checkout.js';

interface Payee {
  id: string;
  amount: number;
}

interface Transfer {
  payeeId: string;
  rejected: boolean;
}

const eventId = (context: ExecutionContext): string =>
  context.switchToHttp().getRequest<{ body: { id: string } }>().body.id;

export abstract class Bank {
  abstract transfer(payee: Payee, key: string): Promise<Transfer>;
}

@Controller()
export class PayoutsController {
  constructor(
    @Inject(IdempotencyService) private readonly idempotency: IdempotencyService,
    @Inject(Bank) private readonly bank: Bank,
  ) {}

  @Post('payouts')
  @Idempotent()
  @Resumable('payout')
  async payOut(@Body() payees: Payee[]): Promise<Transfer[]> {
    const { idempotency, bank } = this;
    const transfers = [];
    for (const [n, payee] of payees.entries()) {
      transfers.push(await idempotency.step(`pay ${n}`, ({ key }) => bank.transfer(payee, key)));
    }
    return transfers;
  }
}

@Controller()
export class SecurePaymentsController {
  constructor(
    @Inject(IdempotencyService) private readonly idempotency: IdempotencyService,
    @InjectRepository(Order) private readonly orders: Repository<Order>,
    @Inject(Processor) private readonly processor: Processor,
    @Inject(CheckoutService) private readonly checkout: CheckoutService,
  ) {}

  @Post('payments')
  @Idempotent()
  @Resumable('payment')
  async pay(@Body() { amount }: CreateOrder): Promise<Order | { redirectUrl: string }> {
    const { idempotency, orders, processor } = this;
    const undo = ({ id }: Order): unknown => orders.update(id, { status: 'cancelled' });
    const order = await idempotency.step('order', () => orders.save({ amount }), { undo });
    const charge = await idempotency.step('charge', ({ key }) => processor.charge(order, key));
    if (charge.declined) throw new HttpException('The card was declined.', 402);
    if (charge.redirectUrl) return { redirectUrl: charge.redirectUrl };
    return this.checkout.markPaid(order.id, charge.id);
  }

  @Post('processor-events')
  @Idempotent(webhook({ provider: 'processor', eventId }))
  async conclude(@Body() event: { orderId: number; chargeId?: string }): Promise<void> {
    if (event.chargeId) await this.checkout.markPaid(event.orderId, event.chargeId);
    else
      await this.orders.update({ id: event.orderId, status: 'pending' }, { status: 'cancelled' });
  }
}

@Injectable()
export class ExpiredOrders {
  constructor(
    @Inject(IdempotencyService) private readonly idempotency: IdempotencyService,
    @InjectRepository(Order) private readonly orders: Repository<Order>,
    @Inject(Processor) private readonly processor: Processor,
    @Inject(CheckoutService) private readonly checkout: CheckoutService,
  ) {}

  async settle(operation: UnfinishedOperation): Promise<void> {
    await this.idempotency.settle(operation, async ({ steps }) => {
      const order = steps[0].result as Order | undefined;
      const charge = steps[1] && (await this.processor.findCharge(steps[1].key));
      if (order && charge && !charge.declined) {
        return { status: 201, body: await this.checkout.markPaid(order.id, charge.id) };
      }
      if (order) await this.orders.update(order.id, { status: 'cancelled' });
      return { status: 402, body: { message: 'The card was not charged.' } };
    });
  }
}
