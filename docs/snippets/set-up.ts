import { Body, Controller, Module, Post } from '@nestjs/common';
import { InjectRepository, TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';

import type { DataSourceOptions, Repository } from 'typeorm';
import type { CreatePayment } from '../../apps/payments/src/payments/create-payment.dto.js';
import { Payment } from '../../apps/payments/src/payments/payment.entity.js';

declare const db: DataSourceOptions;

@Controller()
export class PaymentsController {
  constructor(@InjectRepository(Payment) private readonly payments: Repository<Payment>) {}

  @Post('payments')
  @Idempotent() // the first line of set-up
  create(@Body() dto: CreatePayment): Promise<Payment> {
    return this.payments.save(dto);
  }
}

@Module({
  imports: [
    TypeOrmModule.forRoot(db),
    TypeOrmModule.forFeature([Payment]),
    IdempotencyModule.forRoot(), // the second
  ],
  controllers: [PaymentsController],
})
export class AppModule {}
