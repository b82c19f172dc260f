import { ApiProperty } from '@nestjs/swagger';
import { Exclude } from 'class-transformer';
import {
  Check,
  Column,
  CreateDateColumn,
  Entity,
  ForeignKey,
  PrimaryGeneratedColumn,
  Unique,
} from 'typeorm';
import { Payment } from '../payments/payment.entity.js';

@Entity('refunds')
@Unique('refunds_processor_refund', ['processorRefundId'])
@Check('refunds_amount', 'amount > 0')
export class Refund {
  @ApiProperty({ format: 'uuid' })
  @PrimaryGeneratedColumn('uuid')
  id!: string;

  @ApiProperty({ format: 'uuid' })
  @Column('uuid', { name: 'payment_id' })
  @ForeignKey(() => Payment, { name: 'refunds_payment' })
  paymentId!: string;

  @ApiProperty({ description: "In minor units of the payment's currency" })
  @Column('integer')
  amount!: number;

  @Exclude()
  @Column('uuid', { name: 'processor_refund_id' })
  processorRefundId!: string;

  @ApiProperty()
  @CreateDateColumn({ type: 'timestamptz', name: 'created_at' })
  createdAt!: Date;
}
