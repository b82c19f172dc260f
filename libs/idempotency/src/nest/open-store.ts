import type { DataSource } from 'typeorm';
import { PostgresStore } from '../postgres/postgres.store.js';
import { databaseOf, joinDataSource } from '../typeorm/data-source-join.js';

/** Opens the store on the data source's own pool, and makes that data source use its transactions. */
export async function openStore(
  dataSource: DataSource,
  providers: unknown[],
): Promise<PostgresStore> {
  const store = await PostgresStore.connect(databaseOf(dataSource));
  await joinDataSource(dataSource, store.requests, providers);
  return store;
}
