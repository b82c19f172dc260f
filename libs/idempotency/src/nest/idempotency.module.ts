import {
  type BeforeApplicationShutdown,
  type DynamicModule,
  Inject,
  Module,
  type OnModuleInit,
} from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { Engine } from '../core/engine.js';
import { PROTECTOR } from './idempotency.interceptor.js';
import {
  type IdempotencyModuleAsyncOptions,
  type IdempotencyModuleOptions,
  MODULE_OPTIONS,
} from '../core/options.js';
import { IdempotencyPruner } from './idempotency.pruner.js';
import { IdempotencyService } from './idempotency.service.js';
import { findDataSource } from './find-data-source.js';
import { ProtectedHandlers } from './protected-handlers.js';
import { validModuleOptions } from './validate-options.js';
import { PostgresStore } from '../postgres/postgres.store.js';

function createEngine(options: IdempotencyModuleOptions, modules: ModulesContainer): Engine {
  // Two would each wrap the data source, and their handlers would disagree on whose options count.
  if ([...modules.values()].filter(({ metatype }) => metatype === IdempotencyModule).length > 1) {
    throw new Error('Import IdempotencyModule.forRoot() once, in the root module: it is global.');
  }
  const { store, dataSource, onOutcome } = options;
  return new Engine(async () => {
    await store?.open?.();
    return store ?? PostgresStore.open(findDataSource(modules, dataSource));
  }, onOutcome);
}

@Module({})
export class IdempotencyModule implements OnModuleInit, BeforeApplicationShutdown {
  constructor(@Inject(Engine) private readonly engine: Engine) {}

  static forRoot(options: IdempotencyModuleOptions = {}): DynamicModule {
    return this.forRootAsync({ useFactory: () => options });
  }

  static forRootAsync({
    imports,
    inject,
    useFactory,
  }: IdempotencyModuleAsyncOptions): DynamicModule {
    if (typeof useFactory !== 'function') {
      throw new TypeError('IdempotencyModule.forRootAsync(): "useFactory" must be a function.');
    }
    const loadOptions = async (...dependencies: unknown[]): Promise<IdempotencyModuleOptions> =>
      validModuleOptions(await useFactory(...dependencies));
    return {
      module: IdempotencyModule,
      global: true,
      imports,
      providers: [
        { provide: MODULE_OPTIONS, useFactory: loadOptions, inject },
        { provide: Engine, useFactory: createEngine, inject: [MODULE_OPTIONS, ModulesContainer] },
        { provide: PROTECTOR, useClass: ProtectedHandlers },
        IdempotencyService,
        IdempotencyPruner,
      ],
      exports: [IdempotencyService, PROTECTOR],
    };
  }

  async onModuleInit(): Promise<void> {
    await this.engine.store();
  }

  beforeApplicationShutdown(): Promise<void> {
    return this.engine.drain();
  }
}
