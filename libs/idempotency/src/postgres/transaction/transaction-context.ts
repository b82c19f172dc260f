import { Execution } from '../../core/execution.js';
import { DETACHED, nearestScope } from '../../core/scope.js';
import type { EndListener } from '../../core/unit-of-work.js';
import type { StoreContext } from '../store-context.js';
import type { Frame, FrameKind } from './frame.js';
import type { RequestTransaction } from './request-transaction.js';

/** The transaction and the frame that running code belongs to. It travels in the async context. */
export class TransactionContext {
  constructor(
    public transaction: RequestTransaction,
    public frame: Frame,
  ) {}

  /** The calling code's context in one store. Without one, its statements go to the pool. */
  static current(store: StoreContext): TransactionContext | undefined {
    const context = nearestScope((scope) => {
      if (scope === DETACHED) return null;
      const found =
        scope instanceof Execution ? (scope.unitOfWork as { context?: object })?.context : scope;
      const isOurs = found instanceof TransactionContext && found.transaction.store === store;
      return isOurs ? found : undefined;
    });
    if (!context) return undefined;
    const home = context.transaction.stack.homeOf(context.frame);
    return typeof home === 'string' && home !== 'rolled back' ? undefined : context;
  }

  /** The calling code's frame, if that code belongs to this transaction. */
  static frameIn(transaction: RequestTransaction): Frame | undefined {
    const current = TransactionContext.current(transaction.store);
    return current?.transaction === transaction ? current.frame : undefined;
  }

  /** Its code was left behind by a handler or a step that has failed. */
  get isLate(): boolean {
    return this.transaction.stack.homeOf(this.frame) === 'rolled back';
  }

  /** Opens an inner frame, and resolves to the context of its code. */
  async open(kind: FrameKind, owner?: object): Promise<TransactionContext | undefined> {
    const { transaction } = this;
    const { stack } = transaction;
    return stack.inTurn(
      this.frame,
      () => new TransactionContext(transaction, stack.push(kind, owner)),
    );
  }

  /** Tells the fate of what its code writes, once that is known. */
  onEnd(listener: EndListener): void {
    this.transaction.stack.onEnd(this.frame, listener);
  }

  /** The same for the calling code. Code that writes elsewhere gets the fate of this context. */
  onCallersEnd(listener: EndListener): void {
    const current = TransactionContext.current(this.transaction.store);
    const isOwn =
      current?.transaction === this.transaction || current?.transaction.terms.purpose === 'late';
    (isOwn ? current : this).onEnd(listener);
  }
}
