import { Injectable } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Repository, type FindOneOptions, type FindOptionsWhere } from 'typeorm';
import { AlreadyRecordedError, ApiError } from '../api-error.js';
import { LedgerService } from '../ledger/ledger.service.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import type { CreatePayment } from './create-payment.dto.js';
import { Payment } from './payment.entity.js';

/** Opens no transaction: under `@Idempotent()`, these repositories are already in the request's. */
@Injectable()
export class PaymentsService {
  constructor(
    @InjectRepository(Payment) private readonly payments: Repository<Payment>,
    private readonly processor: SimulatedProcessor,
    private readonly ledger: LedgerService,
  ) {}

  async create(merchantId: string, request: CreatePayment, processorKey: string): Promise<Payment> {
    const charge = await this.processor.charge(processorKey, request);
    const earlier = await this.payments.findOneBy({ chargeId: charge.id });
    if (earlier) throw new AlreadyRecordedError(`payment ${earlier.id}`);

    const payment = await this.payments.save(
      this.payments.create({
        merchantId,
        amount: request.amount,
        refunded: 0,
        currency: request.currency,
        status: charge.approved ? 'succeeded' : 'declined',
        reference: request.reference ?? null,
        chargeId: charge.id,
      }),
    );
    if (charge.approved) await this.ledger.post('charge', payment, payment.amount);
    return payment;
  }

  async get(where: FindOptionsWhere<Payment>, lock?: FindOneOptions['lock']): Promise<Payment> {
    const payment = await this.payments.findOne({ where, lock });
    if (!payment) throw new ApiError(404, 'payment_not_found', 'There is no such payment.');
    return payment;
  }

  /** Locks a charged payment until the request commits, so that changes to it take turns. */
  async lockCharged(where: FindOptionsWhere<Payment>): Promise<Payment> {
    const payment = await this.get(where, { mode: 'pessimistic_write' });
    if (payment.status === 'declined') {
      throw new ApiError(409, 'payment_declined', 'This payment was declined: no money moved.');
    }
    return payment;
  }

  async addRefunded(payment: Payment, amount: number): Promise<void> {
    await this.payments.increment({ id: payment.id }, 'refunded', amount);
    await this.ledger.post('refund', payment, amount);
  }

  async settle(chargeId: string): Promise<void> {
    const payment = await this.lockCharged({ chargeId });
    // Two events with different ids can report one settlement.
    if (payment.status === 'settled') return;
    await this.payments.update(payment.id, { status: 'settled' });
    await this.ledger.post('settlement', payment, payment.amount);
  }
}
