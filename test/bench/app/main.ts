import { Body, Controller, Module, Post } from '@nestjs/common';
import { ModuleRef, NestFactory } from '@nestjs/core';
import { InjectRepository, TypeOrmModule } from '@nestjs/typeorm';
import { GaugesController } from './gauges.controller.js';
import { Payment } from './payment.entity.js';

const { DATABASE_URL, PORT, PROTECTION } = process.env;

// Each contender's process loads its own library and no other.
const { imports, Protected, Pruner } = await import(`./protections/${PROTECTION}.js`);

@Controller()
class PaymentsController {
  constructor(
    @InjectRepository(Payment) private readonly payments,
    private readonly modules: ModuleRef,
  ) {}

  @Post('payments')
  @Protected()
  decorated(@Body() body) {
    return this.pay(body);
  }

  @Post('undecorated')
  undecorated(@Body() body) {
    return this.pay(body);
  }

  @Post('prune')
  prune() {
    return this.modules.get(Pruner, { strict: false }).prune();
  }

  private async pay({ amount, currency, items }) {
    return { ...(await this.payments.save({ amount, currency })), items };
  }
}

@Module({
  imports: [
    TypeOrmModule.forRoot({
      type: 'postgres',
      url: DATABASE_URL,
      entities: [Payment],
      synchronize: true,
      // The pool stays open while the other contenders take their turns.
      extra: { idleTimeoutMillis: 0 },
    }),
    TypeOrmModule.forFeature([Payment]),
    ...imports,
  ],
  controllers: [PaymentsController, GaugesController],
})
class AppModule {}

const app = await NestFactory.create(AppModule, { logger: ['error', 'warn'], bodyParser: false });
app.useBodyParser('json', { limit: '5mb' });
await app.listen(PORT, '127.0.0.1');
