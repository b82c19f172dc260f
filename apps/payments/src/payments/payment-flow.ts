import { HttpException, HttpStatus, Injectable } from '@nestjs/common';
import { IdempotencyService, Resumable } from 'nestjs-idempotency-keys';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import type { CreatePayment } from './create-payment.dto.js';
import type { Payment } from './payment.entity.js';
import { PaymentsService } from './payments.service.js';

@Injectable()
export class PaymentFlow {
  constructor(
    private readonly payments: PaymentsService,
    private readonly processor: SimulatedProcessor,
    private readonly idempotency: IdempotencyService,
  ) {}

  /** Each step commits by itself. If the client does not retry, an instance calls this again. */
  @Resumable('pay')
  async pay(merchantId: string, request: CreatePayment): Promise<Payment> {
    const { idempotency, payments, processor } = this;
    const order = await idempotency.step('order', () => payments.open(merchantId, request), {
      undo: (order) => payments.decline(order),
    });
    const charge = await idempotency.step('charge', ({ key }) =>
      processor.charge(key, { ...request, paymentId: order.id }),
    );
    if (charge.status === 'succeeded') return payments.record(order, charge);
    throw new HttpException({ ...order, status: charge.status }, HttpStatus.PAYMENT_REQUIRED);
  }
}
