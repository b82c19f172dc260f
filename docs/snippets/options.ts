import type { DynamicModule, Type } from '@nestjs/common';
import {
  CreateIdempotencyKeys1798675200000,
  CreateIdempotencySteps1798761600000,
  IdempotencyModule,
  type IdempotencyModuleOptions,
} from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';

declare const SettingsModule: Type;
declare class Settings {
  keyTtlMs: number;
  createIdempotencyOptions(): IdempotencyModuleOptions;
}

export const imports: DynamicModule[] = [
  IdempotencyModule.forRootAsync({
    imports: [SettingsModule],
    inject: [Settings],
    useFactory: (settings: Settings) => ({ ttlMs: settings.keyTtlMs }),
  }),

  IdempotencyModule.forRootAsync({ imports: [SettingsModule], useExisting: Settings }),
];

export default new DataSource({
  type: 'postgres',
  migrations: [CreateIdempotencyKeys1798675200000, CreateIdempotencySteps1798761600000],
});
