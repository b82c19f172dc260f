import { Body, Controller, HttpException, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { AppPool, DatabaseModule, PrismaService } from './database.module.js';

@Controller()
class ChargesController {
  constructor(private readonly prisma: PrismaService) {}

  @Post('charges')
  @Idempotent({ clientId: 'shop' })
  async create(@Body('amount') amount: number) {
    const charge = await this.prisma.$transaction((tx) => tx.charge.create({ data: { amount } }));
    if (amount > 100) throw new HttpException('The card was declined.', 402);
    return charge;
  }
}

@Module({
  imports: [
    DatabaseModule,
    IdempotencyModule.forRootAsync({
      imports: [DatabaseModule],
      inject: [AppPool, PrismaService],
      useFactory: (pool: AppPool, prisma: PrismaService) => ({ pool, clients: [prisma] }),
    }),
  ],
  controllers: [ChargesController],
})
class AppModule {}

void NestFactory.create(AppModule).then((app) => app.listen(process.env.PORT!, '127.0.0.1'));
