import { enterScope, nearestScope } from '../core/scope.js';
import type { Requests } from '../postgres/session.js';

/** One call of a layer's `transaction(callback)`. Its first statement begins its transaction. */
export class TransactionCall {
  state: 'new' | 'open' | 'ended' = 'new';
  /** The name that the layer has given it, if it is nested in another. */
  savepoint?: string;

  static current(): TransactionCall | undefined {
    return nearestScope((scope) => (scope instanceof TransactionCall ? scope : undefined));
  }

  /** Parallel calls take turns, and all that a callback does shares its transaction's fate. */
  static run<T>(requests: Requests, work: () => T): T {
    if (!requests.current) return work();
    return enterScope(new TransactionCall(), () => requests.scope('callback', work));
  }
}
