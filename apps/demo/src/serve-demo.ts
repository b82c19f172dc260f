// The payments app, plus what no deployment should have: a route with no protection, an open route to
// unfinished(), and a header that kills the process. The demo, the chaos run and tests start this.
import { randomUUID } from 'node:crypto';
import { Controller, Module, Post, UseGuards, type Type } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { IdempotencyService } from 'nestjs-idempotency-keys';
import { AppModule } from '../../payments/src/app.module.js';
import { Config, requireDatabaseUrl } from '../../payments/src/config.js';
import { ApiKeyGuard, MerchantId } from '../../payments/src/merchants/api-key.guard.js';
import { CreatePayment } from '../../payments/src/payments/create-payment.dto.js';
import type { Payment } from '../../payments/src/payments/payment.entity.js';
import { PaymentsModule } from '../../payments/src/payments/payments.module.js';
import { PaymentsService } from '../../payments/src/payments/payments.service.js';
import { ProcessorModule } from '../../payments/src/processor/processor.module.js';
import { SimulatedProcessor } from '../../payments/src/processor/simulated-processor.js';
import { onStopSignal, serve } from '../../payments/src/serve.js';
import { StrictBody } from '../../payments/src/strict-body.js';
import { KillSwitch } from './kill-switch.js';

@Controller()
class DemoController {
  constructor(
    private readonly payments: PaymentsService,
    private readonly processor: SimulatedProcessor,
    private readonly idempotency: IdempotencyService,
  ) {}

  @Post('unprotected/payments')
  @UseGuards(ApiKeyGuard)
  async pay(@MerchantId() merchantId: string, @StrictBody() body: CreatePayment): Promise<Payment> {
    const order = await this.payments.open(merchantId, body);
    const charge = await this.processor.charge(randomUUID(), { ...body, paymentId: order.id });
    return this.payments.record(order, charge);
  }

  @Post('demo/unfinished')
  unfinished(): Promise<object[]> {
    return this.idempotency.unfinished({ limit: 1_000 });
  }
}

@Module({
  imports: [PaymentsModule, ProcessorModule],
  controllers: [DemoController],
  providers: [{ provide: APP_INTERCEPTOR, useClass: KillSwitch }],
})
class DemoModule {}

export async function serveDemo(controllers: Type[] = []): Promise<void> {
  const config = new Config(requireDatabaseUrl());
  const imports = [AppModule.forRoot(config)];
  const app = await serve({ module: DemoModule, imports, controllers }, config);
  onStopSignal(() => app.close());
}
