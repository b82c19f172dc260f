import { Execution } from '../../core/execution.js';
import { DETACHED, nearestScope } from '../../core/scope.js';
import type { Frame } from './frame.js';
import type { StoreContext, RequestTransaction } from './request-transaction.js';

/** Where running code belongs. As a scope it may wait for its frame, as a `save()` does. */
export class TransactionContext {
  constructor(
    readonly workspace: RequestTransaction,
    public frame: Frame,
  ) {}

  /** The calling code's place among the requests of one store, if its request still matters. */
  static current(shared: StoreContext): TransactionContext | undefined {
    const place = nearestScope((scope) => {
      if (scope === DETACHED) return null;
      const found =
        scope instanceof Execution ? (scope.unitOfWork as Partial<Placed>)?.place : scope;
      return found instanceof TransactionContext && found.workspace.shared === shared
        ? found
        : undefined;
    });
    return place && place.workspace.stack.homeOf(place.frame) !== 'pool' ? place : undefined;
  }

  /** The calling code's frame, if that code belongs to this workspace. */
  static frameIn(workspace: RequestTransaction): Frame | undefined {
    const current = TransactionContext.current(workspace.shared);
    return current?.workspace === workspace ? current.frame : undefined;
  }
}

export interface Placed {
  readonly place: TransactionContext;
}
