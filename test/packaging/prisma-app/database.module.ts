import { Injectable, Module, type OnApplicationShutdown } from '@nestjs/common';
import { PrismaPg } from '@prisma/adapter-pg';
import { Pool } from 'pg';
import { PrismaClient } from './generated/client.js';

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
