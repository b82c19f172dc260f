import type { DataSource, EntityManager, QueryRunner } from 'typeorm';
import type { Requests, Session } from '../postgres/session.js';

type Method = (this: EntityManager, ...args: unknown[]) => Promise<unknown>;

const KINDS = {
  transaction: 'callback',
  save: 'save',
  remove: 'save',
  softRemove: 'save',
  recover: 'save',
} as const;

/** Runs the methods that begin and end a transaction in a scope, which lets parallel calls take turns. */
export function scopeInnerTransactions(dataSource: DataSource, requests: Requests): void {
  const Base = dataSource.manager.constructor as typeof EntityManager;
  class ScopedManager extends Base {}

  for (const [name, kind] of Object.entries(KINDS)) {
    const inherited = (): Method => (Base.prototype as unknown as Record<string, Method>)[name];
    const value: Method = function (...args) {
      const given = this.queryRunner;
      const beginsNone = kind === 'save' && given?.isTransactionActive;
      if (beginsNone || !requests.current) return inherited().apply(this, args);
      const runner = given ?? dataSource.createQueryRunner();
      const { session } = runner as { session?: Session };
      const result = requests.scope(kind, () => inherited().apply(runner.manager, args), session);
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
