import { tooLarge } from './exception.js';
import type { Execution } from './execution.js';
import type { RecordId } from './store.js';

export interface Identity {
  id: RecordId | undefined;
  fingerprint: Buffer;
}

export interface Job<T> {
  identify(): Identity | Promise<Identity>;
  work(): Promise<T>;
}

type Ran<T> =
  { replayed: false; value: T; json: string } | { replayed: true; value?: never; json: string };

/** Claim, run and record, for work whose answer is a JSON value. A failure is never stored. */
export async function runOnce<T>(execution: Execution, job: Job<T>): Promise<Ran<T>> {
  try {
    const { id, fingerprint } = await job.identify();
    const record = await execution.acquire(id);
    if (record)
      return { replayed: true, json: execution.replay(record, fingerprint).body.toString() };

    const value = await Promise.race([execution.timedOut, execution.run(() => job.work())]);
    const json = JSON.stringify(value) ?? '';
    const body = Buffer.from(json);
    const { maxResponseBytes } = execution.limits;
    if (body.length > maxResponseBytes) throw tooLarge(maxResponseBytes);
    await execution.commit({ fingerprint, answer: { status: 200, headers: {}, body } });
    return { replayed: false, value, json };
  } catch (cause) {
    const error = execution.explain(cause);
    // Work that returned has had its effects, which a store without transactions cannot undo.
    await execution.fail(error, undefined, execution.handler === 'returned');
    throw error;
  }
}
