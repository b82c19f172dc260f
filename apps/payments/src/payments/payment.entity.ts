import { ApiProperty } from '@nestjs/swagger';
import { Exclude } from 'class-transformer';
import { Check, Column, Entity, ForeignKey, Unique } from 'typeorm';
import { Resource } from '../database/resource.entity.js';
import { Merchant } from '../merchants/merchant.entity.js';

const STATUSES = ['pending', 'succeeded', 'declined', 'canceled', 'settled'] as const;

@Entity('payments')
@Unique('payments_charge', ['chargeId'])
@Check('payments_amounts', 'amount > 0 AND refunded BETWEEN 0 AND amount')
export class Payment extends Resource {
  @Exclude()
  @Column('uuid', { name: 'merchant_id' })
  @ForeignKey(() => Merchant, { name: 'payments_merchant' })
  merchantId!: string;

  @ApiProperty({ description: 'In minor units', example: 1999 })
  @Column('integer')
  amount!: number;

  @ApiProperty({ description: 'The sum of its refunds, pending ones included' })
  @Column('integer')
  refunded!: number;

  @ApiProperty({ example: 'USD' })
  @Column('text')
  currency!: string;

  @ApiProperty({ enum: STATUSES })
  @Column('text')
  status!: (typeof STATUSES)[number];

  @ApiProperty({ type: String, nullable: true })
  @Column('text', { nullable: true })
  reference!: string | null;

  @ApiProperty({ type: String, nullable: true, description: "The processor's id for this payment" })
  @Column('uuid', { name: 'charge_id', nullable: true })
  chargeId!: string | null;
}
