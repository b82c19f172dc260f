import { Injectable } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Repository } from 'typeorm';
import { AlreadyRecordedError, ApiError } from '../api-error.js';
import type { Payment } from '../payments/payment.entity.js';
import { PaymentsService } from '../payments/payments.service.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import { Refund } from './refund.entity.js';

@Injectable()
export class RefundsService {
  constructor(
    @InjectRepository(Refund) private readonly refunds: Repository<Refund>,
    private readonly payments: PaymentsService,
    private readonly processor: SimulatedProcessor,
  ) {}

  async create(
    owned: Pick<Payment, 'id' | 'merchantId'>,
    amount: number,
    processorKey: string,
  ): Promise<Refund> {
    // A key keeps one refund from running twice. The lock keeps two refunds from sharing the rest.
    const payment = await this.payments.lockCharged(owned);
    const left = payment.amount - payment.refunded;
    if (amount > left) {
      throw new ApiError(409, 'refund_exceeds_payment', `Only ${left} is left to refund.`);
    }

    const { id } = await this.processor.refund(processorKey, {
      chargeId: payment.chargeId,
      amount,
    });
    const earlier = await this.refunds.findOneBy({ processorRefundId: id });
    if (earlier) throw new AlreadyRecordedError(`refund ${earlier.id}`);

    await this.payments.addRefunded(payment, amount);
    return this.refunds.save(
      this.refunds.create({ paymentId: payment.id, amount, processorRefundId: id }),
    );
  }
}
