import type { DataSource, EntitySubscriberInterface, ReplicationMode } from 'typeorm';
import { TransactionContext } from '../postgres/transaction/transaction-context.js';
import type { StoreContext } from '../postgres/transaction/request-transaction.js';
import { scopeInnerTransactions } from './inner-transactions.js';
import { cannotJoin, joiningRunnerClass, type PostgresRunner, READER } from './joining-runner.js';

/**
 * Makes everything that reaches one data source from inside a request use that request's
 * transaction. Only this instance is changed; no TypeORM prototype is.
 */
export function joinRequests(dataSource: DataSource, shared: StoreContext): void {
  const { driver, queryResultCache: cache } = dataSource;
  const Base = driver.createQueryRunner('master').constructor as typeof PostgresRunner;
  const Runner = joiningRunnerClass(Base, dataSource, shared);
  driver.createQueryRunner = (mode) => new Runner(driver, mode) as never;
  scopeInnerTransactions(dataSource, shared);

  // Only a query builder asks this, just before it makes a runner for one read.
  const modeForReads = dataSource.defaultReplicationModeForReads.bind(dataSource);
  dataSource.defaultReplicationModeForReads = () =>
    TransactionContext.current(shared) ? (READER as ReplicationMode) : modeForReads();

  // A runner made before the module started is TypeORM's own, and would bypass the request.
  const subscriber: EntitySubscriberInterface = {
    beforeQuery: ({ queryRunner }) => {
      const place = queryRunner instanceof Runner ? undefined : TransactionContext.current(shared);
      if (place) throw cannotJoin(place, 'was made before the app started');
    },
  };
  dataSource.subscribers.push(subscriber);

  // It would publish uncommitted rows, and the database cache would block its other readers.
  if (!cache) return;
  const storeInCache = cache.storeInCache.bind(cache);
  cache.storeInCache = (...args) =>
    TransactionContext.current(shared) ? Promise.resolve() : storeInCache(...args);
}
