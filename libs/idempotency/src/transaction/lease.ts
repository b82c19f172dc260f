import { ignore, LATE, within } from '../core/async.js';
import { logError } from '../core/log.js';
import { type Reply, sendBatch, type Statement } from './batch.js';
import type { PgClient } from './pg.js';

/** A `ROLLBACK` takes no time on a live connection; after this long it is closed instead. */
const ROLLBACK_PATIENCE_MS = 5_000;

/** One connection taken from the pool. It goes back outside any transaction, or is closed. */
export class Lease {
  /** Why the connection can no longer be used. */
  lost?: Error;
  /** The connection holds a setting or a lock that its next user must not inherit. */
  hasSessionState = false;
  /** The last holder's transaction is still open. */
  owesRollback = false;
  private returned = false;
  private unawaited?: Promise<void>;
  private readonly onError = (error: Error): void => {
    // TypeORM would report only its own later failure to roll back.
    if (!this.lost) logError('The database connection was lost', error);
    this.destroy(error);
  };

  constructor(
    readonly client: PgClient,
    private readonly giveBack: (closeBecause?: Error) => void,
  ) {
    client.on('error', this.onError);
  }

  send(statements: Statement[]): Promise<Reply[]> {
    if (this.unawaited) return this.unawaited.then(() => this.send(statements));
    if (this.returned) return Promise.reject(this.lost ?? new Error('The connection was returned'));
    if (!this.owesRollback) return sendBatch(this.client, statements);
    this.owesRollback = false;
    return sendBatch(this.client, [['ROLLBACK'], ...statements]).then((all) => all.slice(1));
  }

  /** Sends the statements once `ready` has resolved, and before any that are sent later. */
  sendUnawaited(ready: Promise<unknown>, statements: Statement[]): void {
    this.unawaited = ready
      .then(() => (this.returned ? undefined : sendBatch(this.client, statements)))
      .catch(ignore)
      .then(() => (this.unawaited = undefined));
  }

  /** Closes the connection if no reply has come in time. */
  async sendWithin(ms: number, statements: Statement[]): Promise<Reply[]> {
    const replies = await within(ms, this.send(statements));
    if (replies !== LATE) return replies;
    const error = new Error(`The database did not answer within ${Math.round(ms)} ms`);
    this.destroy(error);
    throw error;
  }

  release(): void {
    if (this.returned) return;
    this.returned = true;
    if (this.hasSessionState) return this.giveBack(new Error('The session was changed'));
    this.client.removeListener('error', this.onError);
    this.giveBack();
  }

  async rollBack(): Promise<void> {
    try {
      await this.sendWithin(ROLLBACK_PATIENCE_MS, [['ROLLBACK']]);
      this.release();
    } catch (error) {
      this.destroy(error as Error);
    }
  }

  /** The listener stays: a closing connection can still emit errors. */
  destroy(reason: Error): void {
    if (this.returned) return;
    this.returned = true;
    this.lost = reason;
    this.giveBack(reason);
  }
}
