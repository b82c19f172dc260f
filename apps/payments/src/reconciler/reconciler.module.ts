import { Module } from '@nestjs/common';
import { PaymentsModule } from '../payments/payments.module.js';
import { ProcessorModule } from '../processor/processor.module.js';
import { RefundsModule } from '../refunds/refunds.module.js';
import { Reconciler } from './reconciler.js';

@Module({
  imports: [PaymentsModule, ProcessorModule, RefundsModule],
  providers: [Reconciler],
})
export class ReconcilerModule {}
