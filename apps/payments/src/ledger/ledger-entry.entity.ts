import {
  Column,
  CreateDateColumn,
  Entity,
  ForeignKey,
  Index,
  PrimaryGeneratedColumn,
} from 'typeorm';
import { Payment } from '../payments/payment.entity.js';

export type Account = 'processor_receivable' | 'merchant_payable' | 'cash';

/** One side of a posting. Entries are only ever added. */
@Entity('ledger_entries')
export class LedgerEntry {
  @PrimaryGeneratedColumn({ type: 'bigint' })
  id!: string;

  /** Shared by a debit and its credit. */
  @Column('uuid', { name: 'posting_id' })
  postingId!: string;

  @Column('uuid', { name: 'payment_id' })
  @ForeignKey(() => Payment, { name: 'ledger_entries_payment' })
  @Index('ledger_entries_by_payment')
  paymentId!: string;

  @Column('text')
  account!: Account;

  /** A debit is positive, a credit negative. */
  @Column('integer')
  amount!: number;

  @Column('text')
  currency!: string;

  @CreateDateColumn({ type: 'timestamptz', name: 'created_at' })
  createdAt!: Date;
}
