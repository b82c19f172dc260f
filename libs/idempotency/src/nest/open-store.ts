import type { ModulesContainer } from '@nestjs/core';
import type { IdempotencyModuleOptions } from '../core/options.js';
import { joinClients } from '../pg/clients.js';
import { type AppPool, PoolJoin } from '../pg/pool-join.js';
import { PostgresStore } from '../postgres/postgres.store.js';
import { databaseOf, joinDataSource } from '../typeorm/data-source-join.js';
import { findDataSource } from './find-data-source.js';

const CLIENT_CHECK_TIMEOUT_MS = 60_000;

/** Opens the store on the app's own pool, and makes the app's data layer use its transactions. */
export async function openStore(
  options: IdempotencyModuleOptions,
  modules: ModulesContainer,
): Promise<PostgresStore> {
  const providers = [...modules.values()]
    .flatMap((module) => [...module.providers.values()])
    .map(({ instance }): unknown => instance);
  if (options.pool) return openOnPool(options.pool as AppPool, options.clients, providers);
  const dataSource = findDataSource(modules, options.dataSource);
  const store = await PostgresStore.connect(databaseOf(dataSource));
  await joinDataSource(dataSource, store.requests, providers);
  return store;
}

async function openOnPool(
  pool: AppPool,
  clients: IdempotencyModuleOptions['clients'],
  providers: unknown[],
): Promise<PostgresStore> {
  const poolJoin = new PoolJoin(pool);
  const store = await PostgresStore.connect(poolJoin.database);
  poolJoin.join(store.requests);
  const check = store.begin({ timeoutMs: CLIENT_CHECK_TIMEOUT_MS, mayJoin: false });
  try {
    await check.attempt(() => joinClients({ pool, clients }, store.requests, providers));
  } catch (error) {
    check.discard();
    await store.close();
    throw error;
  }
  check.discard();
  return store;
}
