import { setTimeout as sleep } from 'node:timers/promises';
import { Body, Controller, Headers, Module, Post } from '@nestjs/common';
import { ModuleRef, NestFactory } from '@nestjs/core';
import { InjectRepository, TypeOrmModule } from '@nestjs/typeorm';
import { GaugesController } from './gauges.controller.js';
import { lineItems } from './line-items.js';
import { Payment } from './payment.entity.js';
import { imports, inSteps, Protected, Pruner } from './protection.js';
import { Account, ShopController } from './shop.controller.js';

const { DATABASE_URL, PORT } = process.env;

const largeAnswers = {};

@Controller()
class PaymentsController {
  private checkoutInSteps;

  constructor(
    @InjectRepository(Payment) private readonly payments,
    private readonly modules: ModuleRef,
  ) {}

  onModuleInit() {
    this.checkoutInSteps = inSteps(this.checkout.bind(this), this.modules);
  }

  @Post('payments')
  @Protected()
  decorated(@Body() body) {
    return this.pay(body);
  }

  @Post('steps')
  @Protected()
  steps(@Body() body, @Headers('idempotency-key') key) {
    return this.checkoutInSteps(body, key);
  }

  @Post('undecorated')
  undecorated(@Body() body) {
    return this.pay(body);
  }

  @Post('prune')
  prune() {
    return this.modules.get(Pruner, { strict: false }).prune();
  }

  private async checkout(body, step, lastStep) {
    const order = await step('order', () => this.pay(body));
    const charge = await step('charge', async () => {
      if (body.waitMs) await sleep(body.waitMs);
      return { id: `charge-${order.id}` };
    });
    return { ...(await lastStep('receipt', () => this.pay(body))), chargeId: charge.id };
  }

  private async pay({ amount, currency, answerBytes = 0 }) {
    const items = (largeAnswers[answerBytes] ??= lineItems(answerBytes));
    return { ...(await this.payments.save({ amount, currency })), items };
  }
}

@Module({
  imports: [
    TypeOrmModule.forRoot({
      type: 'postgres',
      url: DATABASE_URL,
      entities: [Payment, Account],
      synchronize: true,
      // The pool stays open while the other contenders take their turns.
      extra: { idleTimeoutMillis: 0 },
    }),
    TypeOrmModule.forFeature([Payment]),
    ...imports,
  ],
  controllers: [PaymentsController, ShopController, GaugesController],
})
class AppModule {}

const app = await NestFactory.create(AppModule, { logger: ['error', 'warn'], bodyParser: false });
app.useBodyParser('json', { limit: '5mb' });
await app.listen(PORT, '127.0.0.1');
