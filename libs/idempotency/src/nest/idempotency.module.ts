import {
  type BeforeApplicationShutdown,
  type DynamicModule,
  Inject,
  Module,
  type OnModuleInit,
  type Provider,
} from '@nestjs/common';
import { DiscoveryService, ModulesContainer } from '@nestjs/core';
import { Engine } from '../core/engine.js';
import { PROTECTOR } from './idempotency.interceptor.js';
import {
  type IdempotencyModuleAsyncOptions,
  type IdempotencyModuleOptions,
  type IdempotencyOptionsFactory,
  MODULE_OPTIONS,
} from '../core/options.js';
import { IdempotencyPruner } from './idempotency.pruner.js';
import { IdempotencyResumer } from './idempotency.resumer.js';
import { IdempotencyService } from './idempotency.service.js';
import { classFinder } from './find-classes.js';
import { ProtectedHandlers } from './protected-handlers.js';
import { validModuleOptions } from './validate-options.js';
import { openStore } from './open-store.js';

function createEngine(options: IdempotencyModuleOptions, modules: ModulesContainer): Engine {
  // Two would each wrap the data source, and their handlers would disagree on whose options count.
  if ([...modules.values()].filter(({ metatype }) => metatype === IdempotencyModule).length > 1) {
    throw new Error('Import IdempotencyModule.forRoot() once, in the root module: it is global.');
  }
  const { store, dataSource } = options;
  const engine: Engine = new Engine(async () => {
    await engine.codec.open(await classFinder(modules, dataSource));
    await store?.open?.();
    return store ?? openStore(options, modules);
  }, options);
  return engine;
}

function optionsProviders(options: IdempotencyModuleAsyncOptions): Provider[] {
  const { useFactory, useClass, useExisting } = options;
  const given = [useFactory, useClass, useExisting].filter((way) => way !== undefined);
  if (given.length !== 1 || typeof given[0] !== 'function') {
    throw new TypeError(
      'IdempotencyModule.forRootAsync() takes one of "useFactory" (a function), "useClass" and "useExisting".',
    );
  }
  const create =
    useFactory ?? ((factory: IdempotencyOptionsFactory) => factory.createIdempotencyOptions());
  const provider: Provider = {
    provide: MODULE_OPTIONS,
    useFactory: async (...dependencies: [never]) =>
      validModuleOptions(await create(...dependencies)),
    inject: useFactory ? options.inject : given,
  };
  return useClass ? [provider, useClass] : [provider];
}

@Module({})
export class IdempotencyModule implements OnModuleInit, BeforeApplicationShutdown {
  constructor(@Inject(Engine) private readonly engine: Engine) {}

  static forRoot(options: IdempotencyModuleOptions = {}): DynamicModule {
    return this.forRootAsync({ useFactory: () => options });
  }

  static forRootAsync(options: IdempotencyModuleAsyncOptions): DynamicModule {
    return {
      module: IdempotencyModule,
      global: true,
      imports: options.imports,
      providers: [
        ...optionsProviders(options),
        { provide: Engine, useFactory: createEngine, inject: [MODULE_OPTIONS, ModulesContainer] },
        { provide: PROTECTOR, useClass: ProtectedHandlers },
        IdempotencyService,
        IdempotencyPruner,
        IdempotencyResumer,
        DiscoveryService,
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
