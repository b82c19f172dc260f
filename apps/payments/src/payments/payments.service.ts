import { Injectable } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Repository, type FindOneOptions, type FindOptionsWhere } from 'typeorm';
import { ApiError } from '../api-error.js';
import { LedgerService } from '../ledger/ledger.service.js';
import type { Verdict } from '../processor/processor.types.js';
import type { CreatePayment } from './create-payment.dto.js';
import { Payment } from './payment.entity.js';

/** A pending payment as a step returns it: without its excluded field. */
export type Order = Omit<Payment, 'merchantId'>;

/** Opens no transaction: under `@Idempotent()`, these repositories are already in the request's. */
@Injectable()
export class PaymentsService {
  constructor(
    @InjectRepository(Payment) private readonly payments: Repository<Payment>,
    private readonly ledger: LedgerService,
  ) {}

  async open(merchantId: string, { amount, currency, reference }: CreatePayment): Promise<Payment> {
    const payment = this.payments.create({
      merchantId,
      amount,
      refunded: 0,
      currency,
      status: 'pending',
      reference: reference ?? null,
      chargeId: null,
    });
    await this.payments.insert(payment);
    return payment;
  }

  /** The request, a webhook and the reconciler may each bring the verdict. The first one books it. */
  async record(order: Order, { status, id: chargeId }: Verdict): Promise<Payment> {
    const { id } = order;
    const { affected } = await this.payments.update(
      { id, status: 'pending' },
      { status, chargeId },
    );
    if (!affected) return this.get({ id });
    if (status === 'succeeded') await this.ledger.post('charge', order, order.amount);
    return Object.assign(new Payment(), order, { status, chargeId });
  }

  async decline({ id }: Order): Promise<void> {
    await this.payments.update({ id, status: 'pending' }, { status: 'declined' });
  }

  async get(where: FindOptionsWhere<Payment>, lock?: FindOneOptions['lock']): Promise<Payment> {
    const payment = await this.payments.findOne({ where, lock });
    if (!payment) throw new ApiError(404, 'payment_not_found', 'There is no such payment.');
    return payment;
  }

  /** Locks a charged payment until the next commit, so that changes to it take turns. */
  async lockCharged(where: FindOptionsWhere<Payment>): Promise<Payment & { chargeId: string }> {
    const payment = await this.get(where, { mode: 'pessimistic_write' });
    const { status, chargeId } = payment;
    if (!chargeId || status === 'declined') {
      throw new ApiError(409, `payment_${status}`, `This payment is ${status}, not charged.`);
    }
    return { ...payment, chargeId };
  }

  async addRefunded(id: string, amount: number): Promise<void> {
    await this.payments.increment({ id }, 'refunded', amount);
  }

  async settle(chargeId: string, paymentId?: string): Promise<void> {
    // An event can overtake the processor's answer. The order is there, since its step has committed.
    if (paymentId) {
      await this.record(await this.get({ id: paymentId }), { status: 'succeeded', id: chargeId });
    }
    const payment = await this.lockCharged({ chargeId });
    // Two events with different ids can report one settlement.
    if (payment.status === 'settled') return;
    await this.payments.update(payment.id, { status: 'settled' });
    await this.ledger.post('settlement', payment, payment.amount);
  }
}
