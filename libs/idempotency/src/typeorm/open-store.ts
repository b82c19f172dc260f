import type { DataSource } from 'typeorm';
import type { IsolationLevel } from '../core/store.js';
import type { PooledClient, PgPool } from '../postgres/connection/pg.js';
import { PostgresStore } from '../postgres/postgres.store.js';
import { joinRequests } from './data-source-join.js';
import { joinNestjsCls } from './nestjs-cls.js';
import { joinTypeormTransactional } from './typeorm-transactional.js';

interface PostgresDriver {
  master: PgPool;
  obtainMasterConnection(): Promise<PooledClient>;
}

/** Opens the store on the data source's own pool, and makes that data source use its transactions. */
export async function openStore(
  dataSource: DataSource,
  providers: unknown[],
): Promise<PostgresStore> {
  const driver = dataSource.driver as unknown as PostgresDriver;
  const { schema, isolationLevel } = dataSource.options as {
    schema?: string;
    isolationLevel?: IsolationLevel;
  };
  let pool = driver.master;
  const connect = (): Promise<PooledClient> => driver.obtainMasterConnection();
  const store = await PostgresStore.connect({
    // A data source that is initialized again, as for a new password, has a new pool.
    get pool() {
      return (pool = driver.master ?? pool);
    },
    connect,
    schema,
    isolationLevel,
  });
  joinRequests(dataSource, store.shared);
  joinNestjsCls(dataSource, store.shared, providers);
  await joinTypeormTransactional(dataSource, store.shared);
  return store;
}
