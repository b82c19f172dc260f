import { randomUUID } from 'node:crypto';
import { rm } from 'node:fs/promises';
import { Body, Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';
import {
  freePort,
  ServerProcess,
  temporaryFolder,
} from '../../../libs/local-postgres/src/index.js';
import { Config } from '../../payments/src/config.js';
import { withMigratedDatabase } from '../../payments/src/database/data-source.js';
import type { ChargeRequest } from '../../payments/src/processor/processor.types.js';
import { SimulatedProcessor } from '../../payments/src/processor/simulated-processor.js';
import { countAnswers, countRows, report } from './scoreboard.js';
import { fiveTries, payment } from './tries.js';

/** Work with no write of its own. The processor gets a new key each time: only Redis protects it. */
@Controller()
class ChargesController {
  constructor(private readonly processor: SimulatedProcessor) {}

  @Post('charges')
  @Idempotent()
  charge(@Body() body: ChargeRequest): Promise<object> {
    return this.processor.charge(randomUUID(), body);
  }

  @Post('unprotected/charges')
  chargeUnprotected(@Body() body: ChargeRequest): Promise<object> {
    return this.processor.charge(randomUUID(), body);
  }
}

@Module({ controllers: [ChargesController], providers: [SimulatedProcessor] })
class ChargesModule {}

/** Postgres holds only the simulated processor's books here. */
export async function runRedisDemo(databaseUrl: string): Promise<void> {
  await withMigratedDatabase(databaseUrl);
  await withPrivateRedis(async (redis) => {
    const app = await NestFactory.create(
      {
        module: ChargesModule,
        imports: [IdempotencyModule.forRoot({ store: new RedisStore(redis), clientId: 'demo' })],
        providers: [{ provide: Config, useValue: new Config(databaseUrl) }],
      },
      { logger: ['error', 'warn'] },
    );
    await app.listen(0, '127.0.0.1');
    const tryFiveTimes = async (path: string): Promise<Record<string, number>> => {
      const answers = await fiveTries(await app.getUrl(), { ...payment(path), path });
      return { ...countAnswers(answers), charges: (await countRows(databaseUrl, path)).charges };
    };
    try {
      report('Five tries with one key, on Redis', await tryFiveTimes('/charges'), {
        '201 new': 1,
        '201 replayed': 4,
        charges: 1,
      });
      report('Five tries, unprotected', await tryFiveTimes('/unprotected/charges'), {
        '201 new': 5,
        charges: 5,
      });
    } finally {
      await app.close();
    }
  });
}

async function withPrivateRedis(work: (redis: Redis) => Promise<void>): Promise<void> {
  const [port, folder] = [await freePort(), await temporaryFolder()];
  const flags = [
    '--bind',
    '127.0.0.1',
    '--port',
    String(port),
    '--dir',
    folder,
    '--appendonly',
    'yes',
  ];
  const redis = new Redis(port, '127.0.0.1', { lazyConnect: true, retryStrategy: () => null });
  redis.on('error', () => {}); // connect() and commands reject as well
  const server = await new ServerProcess('redis-server', flags).ready(() => redis.connect());
  try {
    await work(redis);
  } finally {
    redis.disconnect();
    await server.stop();
    await rm(folder, { recursive: true });
  }
}
