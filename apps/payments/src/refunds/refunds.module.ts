import { Module } from '@nestjs/common';
import { TypeOrmModule } from '@nestjs/typeorm';
import { LedgerModule } from '../ledger/ledger.module.js';
import { PaymentsModule } from '../payments/payments.module.js';
import { ProcessorModule } from '../processor/processor.module.js';
import { RefundFlow } from './refund-flow.js';
import { Refund } from './refund.entity.js';
import { RefundsController } from './refunds.controller.js';
import { RefundsService } from './refunds.service.js';

@Module({
  imports: [TypeOrmModule.forFeature([Refund]), LedgerModule, PaymentsModule, ProcessorModule],
  controllers: [RefundsController],
  providers: [RefundFlow, RefundsService],
  exports: [RefundsService],
})
export class RefundsModule {}
