import { Injectable, Module, type OnApplicationShutdown } from '@nestjs/common';
import { PrismaPg } from '@prisma/adapter-pg';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { Pool } from 'pg';
import { defineConfig, env } from 'prisma/config';

declare const PrismaClient: new (options: { adapter: PrismaPg }) => object;

@Injectable()
export class AppPool extends Pool implements OnApplicationShutdown {
  constructor() {
    super({ connectionString: process.env.DATABASE_URL });
  }

  onApplicationShutdown(): Promise<void> {
    return this.end(); // onModuleDestroy() would not let running requests finish
  }
}

@Injectable()
export class PrismaService extends PrismaClient {
  constructor(pool: AppPool) {
    super({ adapter: new PrismaPg(pool) });
  }
}

@Module({ providers: [AppPool, PrismaService], exports: [AppPool, PrismaService] })
export class DatabaseModule {}

export const idempotency = IdempotencyModule.forRootAsync({
  imports: [DatabaseModule],
  inject: [AppPool, PrismaService],
  useFactory: (pool: AppPool, prisma: PrismaService) => ({ pool, clients: [prisma] }),
});

export default defineConfig({
  datasource: { url: env('DATABASE_URL') },
  experimental: { externalTables: true },
  tables: { external: ['public.idempotency_keys', 'public.idempotency_steps'] },
});
