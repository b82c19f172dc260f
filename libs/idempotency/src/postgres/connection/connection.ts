import { ignore } from '../../core/async.js';
import { logError } from '../../core/log.js';
import { isDriverTimeout, type PgError, READ_ONLY, sqlState } from '../errors.js';
import { isAtEnd, type Pipeline, type Reply, type Statement } from './pipeline.js';
import type { PgClient, PgPool } from './pg.js';
import { sendPreparing } from './prepared-insert.js';

/** A `ROLLBACK` takes no time on a live connection; after this long it is closed instead. */
export const ROLLBACK_TIMEOUT_MS = 5_000;

/** Silence is counted in ticks, so that time in which the process was frozen does not count. */
const SILENT_TICKS = 4;

export class SilenceError extends Error {}

interface Watch {
  failure?: Error;
  user?: Connection;
}

const watches = new WeakMap<PgClient, Watch>();

function watch(client: PgClient): Watch {
  if (watches.has(client)) return watches.get(client)!;
  const state: Watch = {};
  watches.set(client, state);
  client.on('error', (error) => {
    state.failure ??= error;
    // TypeORM would report only its own later failure to roll back.
    if (state.user) logError('The database connection was lost', error);
    state.user?.destroy(error);
  });
  return state;
}

/**
 * Gives each of the pool's clients an `error` listener for life. pg-pool takes its own away before
 * a promise can hand the client over, and an error in that gap would end the process.
 */
export function watchClients(pool: PgPool): void {
  if (pool.listeners('acquire').includes(watch)) return;
  pool.on('acquire', watch);
  pool.on('error', ignore);
}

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
  private readonly watch: Watch;
  /** The lock connection, if this is a loan of it. */
  private readonly lender?: Connection;

  constructor(
    readonly client: PgClient,
    private readonly giveBack: (closeBecause?: Error) => void,
  ) {
    this.watch = watch(client);
    if (this.watch.failure) {
      giveBack(this.watch.failure);
      throw this.watch.failure;
    }
    this.lender = this.watch.user;
    this.watch.user = this;
  }

  /** It is the lock connection, whose transaction must be chained to keep a pooler's server. */
  get isLoan(): boolean {
    return !!this.lentUnder;
  }

  exchange(pipeline: Pipeline): Promise<unknown> {
    // A commit that fails ends the chain, and a pooler would hand our locks to its next client.
    const mustCommit = this.isLoan && pipeline.internal.at(-1)?.[0] === 'COMMIT AND CHAIN';
    if (mustCommit) pipeline.closesOnFailedEnd = true;
    return new Promise((resolve, reject) => {
      if (this.isReturned) return reject(this.lost ?? new Error('The connection was returned'));
      this.interrupt = reject;
      sendPreparing(this.client, pipeline).then(resolve, (error: Error) => {
        reject(error);
        // The server may have been demoted, and a new connection may reach its successor.
        if (sqlState(error) === READ_ONLY) this.closeBecause = error;
        const isFatal = isDriverTimeout(error) || (error as PgError).severity === 'FATAL';
        if (isFatal || (mustCommit && isAtEnd(pipeline))) this.destroy(error);
      });
    });
  }

  /** Closes the connection once it has been silent for `ms`. */
  async sendWithin(ms: number, internal: Statement[], replies: Reply[] = []): Promise<Reply[]> {
    const socket = this.client.connection?.stream;
    let [ticks, bytesRead] = [0, socket?.bytesRead];
    const timer = setInterval(() => {
      if (bytesRead !== socket?.bytesRead) [ticks, bytesRead] = [0, socket?.bytesRead];
      else if (++ticks === SILENT_TICKS)
        this.destroy(new SilenceError(`The database did not answer within ${Math.round(ms)} ms`));
    }, ms / SILENT_TICKS);
    try {
      await this.exchange({ internal, replies });
      return replies;
    } finally {
      clearInterval(timer);
    }
  }

  ending(verb: 'COMMIT' | 'ROLLBACK'): Statement {
    return [this.isLoan ? `${verb} AND CHAIN` : verb];
  }

  release(): void {
    if (this.isReturned) return;
    this.isReturned = true;
    this.watch.user = this.lender;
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
    // In pipeline mode, pg would wait for the replies first.
    this.client.connection?.stream.destroy();
    this.interrupt(reason);
    this.onLost(reason);
  }
}
