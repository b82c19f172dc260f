import type { INestApplication } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { MemoryStore, resetKeys } from 'nestjs-idempotency-keys/testing';
import type { DataSource } from 'typeorm';

export async function startAfresh(app: INestApplication, dataSource: DataSource): Promise<void> {
  await dataSource.synchronize(true); // or truncate your own tables
  await resetKeys(app);
}

export const inOneTransaction = IdempotencyModule.forRoot({ store: new MemoryStore() });
