import { ignore } from '../core/async.js';
import { messageOf } from '../core/exception.js';
import type { Lease } from './lease.js';
import { isTransientPgError, pgError } from './pg.js';

const IN_FAILED_TRANSACTION = '25P02';

/** Sends a transaction's statements one at a time, and remembers what went wrong. */
export class StatementQueue {
  /** Set while an SQL error has left the transaction aborted. */
  aborted?: Error;
  sawTransientError = false;
  private unfinished = 0;
  private tail: Promise<unknown> = Promise.resolve();
  private refusal?: Error;

  constructor(private readonly lease: Lease) {}

  get isBusy(): boolean {
    return this.unfinished > 0;
  }

  drained(): Promise<unknown> {
    return this.tail;
  }

  /** Statements that have not been sent yet never will be. */
  refuseWith(error: Error): void {
    this.refusal = error;
  }

  push<T>(send: () => Promise<T>): Promise<T> {
    const result = this.unfinished++ ? this.tail.then(() => this.run(send)) : this.run(send);
    this.tail = result.catch(ignore);
    return result;
  }

  private async run<T>(send: () => Promise<T>): Promise<T> {
    try {
      const refusal = this.lease.lost ?? this.refusal;
      if (refusal) throw refusal;
      const result = await send();
      // Only a rollback to a savepoint succeeds in an aborted transaction, and that mends it.
      this.aborted = undefined;
      return result;
    } catch (error) {
      const { code, severity } = pgError(error);
      if (code === IN_FAILED_TRANSACTION && this.aborted) throw this.aborted;
      if (severity) this.aborted ??= abortedBy(error);
      this.sawTransientError ||= isTransientPgError(error);
      throw error;
    } finally {
      this.unfinished--;
    }
  }
}

function abortedBy(cause: unknown): Error {
  return new Error(
    `An earlier SQL error aborted the request's transaction: ${messageOf(cause)}. ` +
      'To catch such an error and go on, run the statement inside dataSource.transaction().',
    { cause },
  );
}
