import type { DataSource, EntityManager, QueryRunner } from 'typeorm';
import { enterScope } from '../core/scope.js';
import { TransactionContext } from '../postgres/transaction/transaction-context.js';
import type { StoreContext } from '../postgres/transaction/request-transaction.js';

type Method = (this: EntityManager, ...args: unknown[]) => Promise<unknown>;

/** The scope of a method that will begin a transaction on `runner`, and then has that as its frame. */
export class Enclosure extends TransactionContext {
  hasBegun = false;

  constructor(
    { workspace, frame }: TransactionContext,
    readonly kind: 'save' | 'callback',
    readonly runner: object,
  ) {
    super(workspace, frame);
  }
}

const KINDS = {
  transaction: 'callback',
  save: 'save',
  remove: 'save',
  softRemove: 'save',
  recover: 'save',
} as const;

/** Runs the methods that begin and end a transaction in a scope, which lets parallel calls take turns. */
export function scopeInnerTransactions(dataSource: DataSource, shared: StoreContext): void {
  const Base = dataSource.manager.constructor as typeof EntityManager;
  class ScopedManager extends Base {}

  for (const [name, kind] of Object.entries(KINDS)) {
    const inherited = (): Method => (Base.prototype as unknown as Record<string, Method>)[name];
    const value: Method = function (...args) {
      const place = TransactionContext.current(shared);
      const given = this.queryRunner;
      const beginsNone = kind === 'save' && given?.isTransactionActive;
      if (!place || beginsNone) return inherited().apply(this, args);
      const runner = given ?? dataSource.createQueryRunner();
      const enclosure = new Enclosure(place, kind, runner);
      const result = enterScope(enclosure, () => inherited().apply(runner.manager, args));
      return given ? result : result.finally(() => runner.release());
    };
    Object.defineProperty(ScopedManager.prototype, name, {
      value,
      writable: true,
      configurable: true,
    });
  }
  Object.setPrototypeOf(dataSource.manager, ScopedManager.prototype);
  dataSource.createEntityManager = (runner?: QueryRunner) => new ScopedManager(dataSource, runner);
}
