import { Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import Redis from 'ioredis';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';

@Controller()
class EmailsController {
  private sent = 0;

  @Post('emails')
  @Idempotent()
  send() {
    return { sent: ++this.sent };
  }
}

const store = new RedisStore(new Redis(process.env.REDIS_URL!));

@Module({
  imports: [IdempotencyModule.forRoot({ store, clientId: 'shop' })],
  controllers: [EmailsController],
})
class AppModule {}

void NestFactory.create(AppModule).then((app) => app.listen(process.env.PORT!, '127.0.0.1'));
