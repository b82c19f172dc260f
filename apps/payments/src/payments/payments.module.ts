import { Module } from '@nestjs/common';
import { TypeOrmModule } from '@nestjs/typeorm';
import { LedgerModule } from '../ledger/ledger.module.js';
import { ProcessorModule } from '../processor/processor.module.js';
import { PaymentFlow } from './payment-flow.js';
import { Payment } from './payment.entity.js';
import { PaymentsController } from './payments.controller.js';
import { PaymentsService } from './payments.service.js';

@Module({
  imports: [TypeOrmModule.forFeature([Payment]), LedgerModule, ProcessorModule],
  controllers: [PaymentsController],
  providers: [PaymentFlow, PaymentsService],
  exports: [PaymentsService],
})
export class PaymentsModule {}
