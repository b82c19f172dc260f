import { Injectable } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Repository } from 'typeorm';
import { ApiError } from '../api-error.js';
import { LedgerService } from '../ledger/ledger.service.js';
import type { Payment } from '../payments/payment.entity.js';
import { PaymentsService } from '../payments/payments.service.js';
import type { Verdict } from '../processor/processor.types.js';
import { Refund } from './refund.entity.js';

/** A pending refund, with what the later steps need to know of its payment. */
export interface Reservation {
  id: string;
  chargeId: string;
  currency: string;
}

@Injectable()
export class RefundsService {
  constructor(
    @InjectRepository(Refund) private readonly refunds: Repository<Refund>,
    private readonly payments: PaymentsService,
    private readonly ledger: LedgerService,
  ) {}

  /** Sets the amount aside, so that no other refund can take it while this one is under way. */
  async reserve(owned: Pick<Payment, 'id' | 'merchantId'>, amount: number): Promise<Reservation> {
    // A key keeps one refund from running twice. The lock keeps two refunds from sharing the rest.
    const payment = await this.payments.lockCharged(owned);
    const left = payment.amount - payment.refunded;
    if (amount > left) {
      throw new ApiError(409, 'refund_exceeds_payment', `Only ${left} is left to refund.`);
    }
    await this.payments.addRefunded(payment.id, amount);
    const refund = this.refunds.create({ paymentId: payment.id, amount, status: 'pending' });
    await this.refunds.insert(refund);
    return { id: refund.id, chargeId: payment.chargeId, currency: payment.currency };
  }

  get(id: string): Promise<Refund> {
    return this.refunds.findOneByOrFail({ id });
  }

  /** Books a pending refund, or gives its amount back to the payment. */
  async record({ id, currency }: Reservation, verdict: Verdict): Promise<Refund> {
    const { affected } = await this.refunds.update(
      { id, status: 'pending' },
      { status: verdict.status, processorRefundId: verdict.id },
    );
    const refund = await this.get(id);
    if (!affected) return refund;

    const { paymentId, amount, status } = refund;
    if (status === 'succeeded')
      await this.ledger.post('refund', { id: paymentId, currency }, amount);
    else await this.payments.addRefunded(paymentId, -amount);
    return refund;
  }
}
