import { randomUUID } from 'node:crypto';
import { Injectable } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Repository } from 'typeorm';
import type { Payment } from '../payments/payment.entity.js';
import { LedgerEntry, type Account } from './ledger-entry.entity.js';

const POSTINGS = {
  charge: { debit: 'processor_receivable', credit: 'merchant_payable' },
  refund: { debit: 'merchant_payable', credit: 'processor_receivable' },
  settlement: { debit: 'cash', credit: 'processor_receivable' },
} satisfies Record<string, { debit: Account; credit: Account }>;

/** A double-entry ledger: every posting adds up to zero. */
@Injectable()
export class LedgerService {
  constructor(@InjectRepository(LedgerEntry) private readonly entries: Repository<LedgerEntry>) {}

  async post(
    kind: keyof typeof POSTINGS,
    payment: Pick<Payment, 'id' | 'currency'>,
    amount: number,
  ): Promise<void> {
    const { debit, credit } = POSTINGS[kind];
    const posting = { postingId: randomUUID(), paymentId: payment.id, currency: payment.currency };
    await this.entries.insert([
      { ...posting, account: debit, amount },
      { ...posting, account: credit, amount: -amount },
    ]);
  }
}
