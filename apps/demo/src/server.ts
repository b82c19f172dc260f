// The payments app, plus two things that no deployment should have: a route with no protection,
// and a header that kills the process. The demo, the chaos run and the tests start this.
import { randomUUID } from 'node:crypto';
import {
  Controller,
  Injectable,
  Module,
  Post,
  UseGuards,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import type { Request } from 'express';
import { tap, type Observable } from 'rxjs';
import { AppModule } from '../../payments/src/app.module.js';
import { Config, requireDatabaseUrl } from '../../payments/src/config.js';
import { ApiKeyGuard, MerchantId } from '../../payments/src/merchants/api-key.guard.js';
import { CreatePayment } from '../../payments/src/payments/create-payment.dto.js';
import type { Payment } from '../../payments/src/payments/payment.entity.js';
import { PaymentsModule } from '../../payments/src/payments/payments.module.js';
import { PaymentsService } from '../../payments/src/payments/payments.service.js';
import { onStopSignal, serve } from '../../payments/src/serve.js';
import { StrictBody } from '../../payments/src/strict-body.js';
import { DIE_BEFORE_COMMIT } from './api-client.js';

@Controller('unprotected/payments')
@UseGuards(ApiKeyGuard)
class UnprotectedController {
  constructor(private readonly payments: PaymentsService) {}

  @Post()
  create(@MerchantId() merchantId: string, @StrictBody() body: CreatePayment): Promise<Payment> {
    return this.payments.create(merchantId, body, randomUUID());
  }
}

/** Dies at the worst moment: the card is charged, the rows are written, nothing is committed. */
@Injectable()
class KillSwitch implements NestInterceptor {
  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const armed = context.switchToHttp().getRequest<Request>().get(DIE_BEFORE_COMMIT);
    return next.handle().pipe(tap(() => armed && process.kill(process.pid, 'SIGKILL')));
  }
}

@Module({
  imports: [PaymentsModule],
  controllers: [UnprotectedController],
  providers: [{ provide: APP_INTERCEPTOR, useClass: KillSwitch }],
})
class DemoModule {}

const config = new Config(requireDatabaseUrl());
const app = await serve({ module: DemoModule, imports: [AppModule.forRoot(config)] }, config);
onStopSignal(() => app.close());
