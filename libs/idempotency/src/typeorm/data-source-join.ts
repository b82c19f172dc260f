import type { DataSource, EntitySubscriberInterface, ReplicationMode } from 'typeorm';
import type { Database, PgPool, PooledClient, Requests } from '../postgres/session.js';
import { scopeInnerTransactions } from './inner-transactions.js';
import { cannotJoin, joiningRunnerClass, type PostgresRunner, READER } from './joining-runner.js';
import { joinNestjsCls } from './nestjs-cls.js';
import { joinTypeormTransactional } from './typeorm-transactional.js';

interface PostgresDriver {
  master?: PgPool;
  obtainMasterConnection(): Promise<PooledClient>;
}

/** The store uses the data source's own pool. */
export function databaseOf(dataSource: DataSource): Database {
  const driver = dataSource.driver as unknown as PostgresDriver;
  const { schema, isolationLevel } = dataSource.options as Partial<Database>;
  let pool = driver.master!;
  return {
    // A data source that is initialized again, as for a new password, has a new pool.
    get pool() {
      return (pool = driver.master ?? pool);
    },
    connect: () => driver.obtainMasterConnection(),
    schema,
    isolationLevel,
  };
}

/**
 * Makes everything that reaches one data source from inside a request use that request's
 * transaction. Only this instance is changed; no TypeORM prototype is.
 */
export async function joinDataSource(
  dataSource: DataSource,
  requests: Requests,
  providers: unknown[],
): Promise<void> {
  const { driver, queryResultCache: cache } = dataSource;
  const Base = driver.createQueryRunner('master').constructor as typeof PostgresRunner;
  const Runner = joiningRunnerClass(Base, dataSource, requests);
  driver.createQueryRunner = (mode) => new Runner(driver, mode) as never;
  scopeInnerTransactions(dataSource, requests);

  // Only a query builder asks this, just before it makes a runner for one read.
  const modeForReads = dataSource.defaultReplicationModeForReads.bind(dataSource);
  dataSource.defaultReplicationModeForReads = () =>
    requests.current ? (READER as ReplicationMode) : modeForReads();

  // A runner made before the module started is TypeORM's own, and would bypass the request.
  const subscriber: EntitySubscriberInterface = {
    beforeQuery: ({ queryRunner }) => {
      if (queryRunner instanceof Runner || !requests.current) return;
      throw cannotJoin(requests, 'was made before the app started');
    },
  };
  dataSource.subscribers.push(subscriber);
  // TypeORM makes the list anew when it connects again, as for a new password.
  const initialize = dataSource.initialize.bind(dataSource);
  dataSource.initialize = async () => {
    (await initialize()).subscribers.push(subscriber);
    return dataSource;
  };

  // It would publish uncommitted rows, and the database cache would block its other readers.
  if (cache) {
    const storeInCache = cache.storeInCache.bind(cache);
    cache.storeInCache = (...args) =>
      requests.current ? Promise.resolve() : storeInCache(...args);
  }

  joinNestjsCls(dataSource, requests, providers);
  await joinTypeormTransactional(dataSource, requests);
}
