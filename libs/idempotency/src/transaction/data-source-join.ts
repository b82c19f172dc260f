import type { DataSource, EntityManager, EntitySubscriberInterface } from 'typeorm';
import { Execution } from '../core/execution.js';
import { enterScope, nearestScope } from '../core/scope.js';
import { Frame } from './frame.js';
import {
  cannotJoin,
  type JoiningRunner,
  joiningRunnerClass,
  type PostgresRunner,
  type Surroundings,
} from './joining-runner.js';

type Work = (manager: EntityManager) => Promise<unknown>;
type TransactionMethod = (this: EntityManager, ...args: unknown[]) => Promise<unknown>;

/**
 * Makes everything that reaches one data source from inside a request use that request's
 * transaction. Only this instance is changed; no TypeORM prototype is.
 */
export class DataSourceJoin implements Surroundings {
  private readonly Runner: ReturnType<typeof joiningRunnerClass>;

  constructor(readonly dataSource: DataSource) {
    const { driver } = dataSource;
    const Base = driver.createQueryRunner('master').constructor as typeof PostgresRunner;
    this.Runner = joiningRunnerClass(Base, this);
    driver.createQueryRunner = (mode) => new this.Runner(driver, mode) as never;
    this.scopeInnerTransactions();
    this.refuseOlderRunners();
    this.keepOutOfQueryCache();
  }

  currentFrame(): Frame | undefined {
    const frame = nearestScope(this.frameOf);
    return frame && !frame.transaction.isOver ? frame : undefined;
  }

  claimEarly(): Promise<unknown> | undefined {
    return Execution.current()?.claimEarly?.();
  }

  /** Null ends the search: a request without a claim must not borrow an outer one. */
  private readonly frameOf = (scope: object): Frame | null | undefined => {
    if (scope instanceof Execution && !scope.claim) return null;
    const frame = scope instanceof Execution ? scope.claim?.scope : scope;
    return frame instanceof Frame && frame.transaction.owner === this ? frame : undefined;
  };

  /** Runs the callback of `transaction()` in a scope, which lets parallel calls take turns. */
  private scopeInnerTransactions(): void {
    const { dataSource, Runner } = this;
    const inherited = (manager: EntityManager): TransactionMethod =>
      (Object.getPrototypeOf(manager) as { transaction: TransactionMethod }).transaction;

    async function transaction(this: EntityManager, ...args: unknown[]): Promise<unknown> {
      const work = args.find((arg): arg is Work => typeof arg === 'function');
      const isOurs = !this.queryRunner || this.queryRunner instanceof Runner;
      if (!work || !isOurs || !Execution.current()) return inherited(this).apply(this, args);

      const runner = (this.queryRunner ??
        dataSource.createQueryRunner()) as unknown as JoiningRunner;
      const scoped: Work = (manager) =>
        runner.ownFrame ? enterScope(runner.ownFrame, () => work(manager)) : work(manager);
      runner.nextIsScoped = true;
      try {
        return await inherited(this).apply(
          runner.manager,
          args.map((arg) => (arg === work ? scoped : arg)),
        );
      } finally {
        if (!this.queryRunner) await runner.release();
      }
    }

    const withScopes = (manager: EntityManager): EntityManager => {
      manager.transaction = transaction;
      return manager;
    };
    const createEntityManager = dataSource.createEntityManager.bind(dataSource);
    dataSource.createEntityManager = (runner) => withScopes(createEntityManager(runner));
    withScopes(dataSource.manager);
  }

  /** A runner made before the module started is TypeORM's own, and would bypass the request. */
  private refuseOlderRunners(): void {
    const subscriber: EntitySubscriberInterface = {
      beforeQuery: ({ queryRunner }) => {
        const frame = queryRunner instanceof this.Runner ? undefined : this.currentFrame();
        if (frame) throw frame.transaction.condemn(cannotJoin('was made before the app started'));
      },
    };
    this.dataSource.subscribers.push(subscriber);
  }

  /** It would publish uncommitted rows, and the database cache would block its other readers. */
  private keepOutOfQueryCache(): void {
    const cache = this.dataSource.queryResultCache;
    if (!cache) return;
    const storeInCache = cache.storeInCache.bind(cache);
    cache.storeInCache = (...args) =>
      this.currentFrame() ? Promise.resolve() : storeInCache(...args);
  }
}
