import { setImmediate as nextTurn } from 'node:timers/promises';
import { logger } from '../../core/log.js';
import type { Frame } from './frame.js';
import type { RequestTransaction } from './request-transaction.js';
import { TransactionContext } from './transaction-context.js';

const lateContexts = new WeakMap<Frame, TransactionContext>();

/**
 * Runs `action` where the code of `context` belongs, and resolves to nothing if that is the pool.
 * Nobody awaits the work that a failed handler has left behind, so rejecting it would end the
 * process. It runs in a transaction that is always rolled back.
 */
export async function inContext<T>(
  context: TransactionContext,
  action: (context: TransactionContext) => Promise<T | undefined>,
): Promise<T | undefined> {
  const result = context.isLate ? undefined : await action(context);
  if (result !== undefined || !context.isLate) return result;
  return inContext(lateContexts.get(context.frame) ?? beginLate(context), action);
}

function beginLate({ transaction, frame: failed }: TransactionContext): TransactionContext {
  const late = transaction.fork('late', failed);
  const context = new TransactionContext(late, late.stack.root);
  const end = (): void => {
    if (late.stack.isOver) return;
    clearTimeout(timer);
    lateContexts.delete(failed);
    if (late.stack.above().some(({ hasWriter }) => hasWriter)) {
      logger.warn(
        'A write that a failed handler or step had left behind was rolled back. To keep such a ' +
          'write, make it in outsideTransaction().',
      );
    }
    void late.end('rolled back');
  };
  const timer = setTimeout(end, late.terms.timeoutMs);
  lateContexts.set(failed, context);
  void idle(late).then(end);
  return context;
}

/** Statements that follow each other with no pause share the transaction, and see each other. */
async function idle({ lazy, stack }: RequestTransaction): Promise<void> {
  do {
    await lazy.drained();
    if (stack.top !== stack.root) await stack.top.closed();
    await nextTurn();
  } while (lazy.isBusy || stack.top !== stack.root);
}
