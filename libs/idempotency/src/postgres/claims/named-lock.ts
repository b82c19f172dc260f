import { hash } from 'node:crypto';
import type { StoreContext } from '../store-context.js';
import { inContext } from '../transaction/late-work.js';
import { seesNewCommits } from '../transaction/terms.js';
import { TransactionContext } from '../transaction/transaction-context.js';

/** Like a row lock it takes a transaction id, by which a later step() sees that it would lose it. */
const sql = 'SELECT pg_advisory_xact_lock($1::int, $2::int), pg_current_xact_id()';

/** Part of the stored format. Postgres keeps locks of two integers apart from those of keys. */
function lockIdOf(name: string): number[] {
  const digest = hash('sha256', JSON.stringify(['named lock', name]), 'buffer');
  return [digest.readInt32BE(0), digest.readInt32BE(4)];
}

/** Waits for the lock of that name, which the calling code's transaction then holds until it ends. */
export async function takeNamedLock(store: StoreContext, name: string): Promise<void> {
  const current = TransactionContext.current(store);
  const terms = current?.transaction.terms;
  if (terms && !seesNewCommits(terms)) {
    throw new Error(
      `lock() protects nothing at ${terms.isolationLevel}, where reads do not see what its last holder wrote. ` +
        'Use READ COMMITTED.',
    );
  }
  const lock = { query: sql, sql, values: lockIdOf(name), sender: {}, isPlainRead: false };
  const take = ({ transaction, frame }: TransactionContext): Promise<unknown> =>
    transaction.run(frame, { ...lock, kind: 'lock' });
  if (current && (await inContext(current, take))) return;
  throw new Error('lock() has no transaction here: its request or its step has committed.');
}
