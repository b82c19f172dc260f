import { test } from 'node:test';
import { Module } from '@nestjs/common';
import { Redis } from 'ioredis';
import {
  IdempotencyModule,
  type IdempotencyService,
  type IdempotencyStore,
} from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { storeContract } from 'nestjs-idempotency-keys/testing';

declare const MyStore: new () => IdempotencyStore;

const redis = new Redis();

@Module({ imports: [IdempotencyModule.forRoot({ store: new RedisStore(redis) })] })
export class AppModule {
  async onApplicationShutdown(): Promise<void> {
    await redis.quit();
  }
}

export async function freeIfUnknown(idempotency: IdempotencyService, key: string): Promise<void> {
  const address = { clientId: 'alice', key };
  const found = await idempotency.find(address);
  if (found?.state === 'unknown') await idempotency.forget(address);
}

for (const { name, run } of storeContract({ store: () => new MyStore(), rollsBack: false })) {
  void test(name, run);
}
