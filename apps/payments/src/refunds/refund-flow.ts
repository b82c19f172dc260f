import { HttpException, HttpStatus, Injectable } from '@nestjs/common';
import { instanceToPlain } from 'class-transformer';
import { IdempotencyService, Resumable } from 'nestjs-idempotency-keys';
import type { Payment } from '../payments/payment.entity.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import type { Refund } from './refund.entity.js';
import { RefundsService } from './refunds.service.js';

@Injectable()
export class RefundFlow {
  constructor(
    private readonly refunds: RefundsService,
    private readonly processor: SimulatedProcessor,
    private readonly idempotency: IdempotencyService,
  ) {}

  /** The payment's row is locked in the first step only, and is free while the processor works. */
  @Resumable('refund')
  async refund(payment: Pick<Payment, 'id' | 'merchantId'>, amount: number): Promise<Refund> {
    const { idempotency, refunds, processor } = this;
    const reservation = await idempotency.step('reserve', () => refunds.reserve(payment, amount), {
      undo: (reservation) => refunds.record(reservation, { status: 'declined', id: null }),
    });
    const payout = await idempotency.step('refund', ({ key }) =>
      processor.refund(key, { chargeId: reservation.chargeId, amount }),
    );
    if (payout.status === 'succeeded') return refunds.record(reservation, payout);
    const refund = instanceToPlain(await refunds.get(reservation.id));
    throw new HttpException({ ...refund, status: payout.status }, HttpStatus.PAYMENT_REQUIRED);
  }
}
