import { ignore, LATE, within } from '../../core/async.js';
import { logError } from '../../core/log.js';
import { isDriverTimeout, type PgError, READ_ONLY, sqlState } from '../errors.js';
import { type Pipeline, type Reply, sendPipeline, type Statement } from './pipeline.js';
import type { PgClient } from './pg.js';

/** A `ROLLBACK` takes no time on a live connection; after this long it is closed instead. */
export const ROLLBACK_TIMEOUT_MS = 5_000;

/** One connection, used for one pipeline at a time. It goes back outside any transaction, or is closed. */
export class Connection {
  /** Why the connection can no longer be used. */
  lost?: Error;
  /** Why its next user must not get it, as when it holds a setting or a lock. */
  closeBecause?: Error;
  /** It came with a transaction that has begun and run nothing. */
  hasBegun = false;
  /** On the lock connection, the token of the locks that it holds. */
  lentUnder?: string;
  onLost: (error: Error) => void = ignore;
  onReturn: () => void = ignore;
  private isReturned = false;
  private interrupt: (error: Error) => void = ignore;
  private readonly onError = (error: Error): void => {
    // TypeORM would report only its own later failure to roll back.
    if (!this.isReturned) logError('The database connection was lost', error);
    this.destroy(error);
  };

  constructor(
    readonly client: PgClient,
    private readonly giveBack: (closeBecause?: Error) => void,
  ) {
    client.on('error', this.onError);
  }

  /** It is the lock connection, whose transaction must be chained to keep a pooler's server. */
  get isLoan(): boolean {
    return !!this.lentUnder;
  }

  exchange(pipeline: Pipeline): Promise<unknown> {
    return new Promise((resolve, reject) => {
      if (this.isReturned) return reject(this.lost ?? new Error('The connection was returned'));
      this.interrupt = reject;
      sendPipeline(this.client, pipeline).then(resolve, (error: Error) => {
        reject(error);
        // The server may have been demoted, and a new connection may reach its successor.
        if (sqlState(error) === READ_ONLY) this.closeBecause = error;
        if (isDriverTimeout(error) || (error as PgError).severity === 'FATAL') this.destroy(error);
      });
    });
  }

  /** Closes the connection if no reply has come in time. */
  async sendWithin(ms: number, internal: Statement[], replies: Reply[] = []): Promise<Reply[]> {
    if ((await within(ms, this.exchange({ internal, replies }))) !== LATE) return replies;
    const error = new Error(`The database did not answer within ${Math.round(ms)} ms`);
    this.destroy(error);
    throw error;
  }

  ending(verb: 'COMMIT' | 'ROLLBACK'): Statement {
    return [this.isLoan ? `${verb} AND CHAIN` : verb];
  }

  release(): void {
    if (this.isReturned) return;
    this.isReturned = true;
    // A closing connection can still emit errors.
    if (!this.closeBecause) this.client.removeListener('error', this.onError);
    this.giveBack(this.closeBecause);
    this.onReturn();
  }

  async rollBack(): Promise<void> {
    try {
      await this.sendWithin(ROLLBACK_TIMEOUT_MS, [this.ending('ROLLBACK')]);
      this.release();
    } catch (error) {
      this.destroy(error as Error);
    }
  }

  destroy(reason: Error): void {
    if (this.isReturned) return;
    this.lost = this.closeBecause = reason;
    this.release();
    this.interrupt(reason);
    this.onLost(reason);
  }
}
