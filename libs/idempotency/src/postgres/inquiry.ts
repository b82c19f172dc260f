import type { ClaimRequest, KeyState, NewRecord } from '../core/store.js';
import type { Reply, Statement } from '../transaction/batch.js';
import type { Frame } from '../transaction/frame.js';
import { type KeyTable, type Lookup, readLookup } from './key-table.js';

/** Comes after the lock, because rolling back to a savepoint frees the locks taken since. */
export const BEFORE_WORK = 'idempotency_work';

export type Send = (statements: Statement[]) => Promise<Reply[]>;

/** The statements that store a record: none for a request without a key. */
export type Recorder = (record: NewRecord) => Statement[];

export interface Inquiry {
  /** Its first column tells whether the key's lock was won. */
  lock: Statement;
  frame: Frame;
  send: Send;
}

/** Tries the key's lock and learns what is stored: in one round trip, for a new key. */
export async function inquire(
  keys: KeyTable,
  { id, ttlMs }: ClaimRequest,
  { lock, frame, send }: Inquiry,
  begin?: Statement,
): Promise<KeyState | { state: 'free'; recorder: Recorder }> {
  const opening = begin ? [begin, lock] : [lock];
  // In a nested claim, a second savepoint of that name would hide the request's.
  const savepoint = begin ? BEFORE_WORK : 'idempotency_probe';
  const mark: Statement = [`SAVEPOINT ${savepoint}`];
  if (!id) {
    await send([...opening, mark]);
    return { state: 'free', recorder: () => [] };
  }

  // The lookup is a statement of its own, so that its snapshot is taken after the lock. At the
  // stricter levels the snapshot is older than the lock, and only the probe can be trusted.
  const seesLatest = frame.transaction.terms.isolationLevel.startsWith('READ');
  const check: Statement[] = seesLatest
    ? [keys.lookUp(id)]
    : [keys.probe(id), [`ROLLBACK TO SAVEPOINT ${savepoint}`]];
  const [locked, , checked] = (await send([...opening, mark, ...check])).slice(begin ? 1 : 0);

  let found: Lookup;
  if (seesLatest) found = readLookup(checked);
  else if (checked.rowCount === 1) found = 'absent';
  else found = readLookup((await send([keys.lookUp(id)]))[0]);

  // A record means replay whoever holds the lock, so replays never conflict with each other.
  if (typeof found !== 'string') return { state: 'finished', record: found };
  if (locked.row![0] !== 't') return { state: 'in_flight' };
  const clearing = found === 'expired' ? [keys.deleteExpired(id)] : [];
  return { state: 'free', recorder: (record) => [...clearing, keys.insert(id, record, ttlMs)] };
}
