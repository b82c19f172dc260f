import type { DynamicModule, Type } from '@nestjs/common';
import { CreateIdempotencyKeys1798675200000, IdempotencyModule } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';

interface TenantRequest {
  user: { id: string; tenantId: string };
}

declare const SettingsModule: Type;
declare class Settings {
  keyTtlMs: number;
}

export const imports: DynamicModule[] = [
  IdempotencyModule.forRoot({
    clientId: (context) => {
      const { user } = context.switchToHttp().getRequest<TenantRequest>();
      return JSON.stringify([user.tenantId, user.id]);
    },
  }),

  IdempotencyModule.forRootAsync({
    imports: [SettingsModule],
    inject: [Settings],
    useFactory: (settings: Settings) => ({ ttlMs: settings.keyTtlMs }),
  }),
];

export default new DataSource({
  type: 'postgres',
  migrations: [CreateIdempotencyKeys1798675200000],
});
