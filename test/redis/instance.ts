import 'reflect-metadata';
import { Controller, Delete, Inject, Module, Param, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { IdempotencyModule, IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';

// An app in a process of its own, with no TypeORM. Its effect is a line of output.

const { port, redisPort, store } = JSON.parse(process.argv[2]);
let finish;

@Controller()
class Work {
  constructor(@Inject(IdempotencyService) private idempotency) {}

  @Post('work')
  @Idempotent({ clientId: 'all', waitMs: 0 })
  work() {
    console.log('effect');
    return new Promise((resolve) => (finish = resolve)).then((how) => {
      if (how === 'try-again') throw { statusCode: 429, message: 'Try again' };
      return { port };
    });
  }

  @Post('finish/:how')
  finish(@Param('how') how) {
    finish(how);
  }

  @Delete('keys/:key')
  forget(@Param('key') key) {
    return this.idempotency.forget({ clientId: 'all', key });
  }
}

const redis = new Redis(redisPort, '127.0.0.1');

@Module({
  imports: [IdempotencyModule.forRoot({ store: new RedisStore(redis, store) })],
  controllers: [Work],
})
class Instance {}

await (await NestFactory.create(Instance, { logger: false })).listen(port, '127.0.0.1');
