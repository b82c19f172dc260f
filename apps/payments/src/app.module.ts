import { ClassSerializerInterceptor, Module, type DynamicModule } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { Config } from './config.js';
import { dataSourceOptions } from './database/data-source.js';
import { PaymentsModule } from './payments/payments.module.js';
import { ReconcilerModule } from './reconciler/reconciler.module.js';
import { RefundsModule } from './refunds/refunds.module.js';
import { WebhooksModule } from './webhooks/webhooks.module.js';

@Module({})
export class AppModule {
  static forRoot(config: Config): DynamicModule {
    return {
      module: AppModule,
      global: true,
      imports: [
        TypeOrmModule.forRoot(dataSourceOptions(config.databaseUrl)),
        IdempotencyModule.forRoot({
          timeoutMs: config.requestTimeoutMs,
          resumeAfterMs: config.resumeAfterMs,
          encryption: config.encryptionKeys && { keys: config.encryptionKeys },
        }),
        PaymentsModule,
        RefundsModule,
        WebhooksModule,
        ReconcilerModule,
      ],
      providers: [
        { provide: Config, useValue: config },
        { provide: APP_INTERCEPTOR, useClass: ClassSerializerInterceptor },
      ],
      exports: [Config],
    };
  }
}
