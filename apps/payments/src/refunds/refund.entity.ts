import { ApiProperty } from '@nestjs/swagger';
import { Exclude } from 'class-transformer';
import { Check, Column, Entity, ForeignKey, Unique } from 'typeorm';
import { Resource } from '../database/resource.entity.js';
import { Payment } from '../payments/payment.entity.js';

const STATUSES = ['pending', 'succeeded', 'declined', 'canceled'] as const;

@Entity('refunds')
@Unique('refunds_processor_refund', ['processorRefundId'])
@Check('refunds_amount', 'amount > 0')
export class Refund extends Resource {
  @ApiProperty({ format: 'uuid' })
  @Column('uuid', { name: 'payment_id' })
  @ForeignKey(() => Payment, { name: 'refunds_payment' })
  paymentId!: string;

  @ApiProperty({ description: "In minor units of the payment's currency" })
  @Column('integer')
  amount!: number;

  @ApiProperty({ enum: STATUSES })
  @Column('text', { default: 'succeeded' })
  status!: (typeof STATUSES)[number];

  @Exclude()
  @Column('uuid', { name: 'processor_refund_id', nullable: true })
  processorRefundId!: string | null;
}
