import type { DynamicModule } from '@nestjs/common';
import { IdempotencyModule, type IdempotencyService } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';

export function withEncryption(): DynamicModule {
  const keys = (process.env.ENCRYPTION_KEYS ?? '').split(',');
  return IdempotencyModule.forRoot({ encryption: { keys } });
}

export class Accounts {
  constructor(
    private readonly users: Repository<{ id: string }>,
    private readonly idempotency: IdempotencyService,
  ) {}

  async close(userId: string): Promise<void> {
    await this.users.delete(userId);
    this.idempotency.afterCommit(() => this.idempotency.forgetClient(userId));
  }
}
