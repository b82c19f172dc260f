import { setImmediate as nextTurn } from 'node:timers/promises';
import { type Deferred, deferred, ignore } from '../../core/async.js';
import { leaveScopes } from '../../core/scope.js';
import type { Connection } from '../connection/connection.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { sqlState } from '../errors.js';
import type { KeyLock } from './claim-queue.js';
import { CHECK_DEFERRED, MAX_BATCH, proveKeys } from './lock-statements.js';

interface Write extends Deferred<Reply[] | undefined> {
  keyLock: KeyLock;
  statements: Statement[];
}

/**
 * Commits the small writes of several keys in one transaction. That is not on the lock connection,
 * where a wait for a table or for a standby would hold up every replay.
 */
export class WriteQueue {
  private readonly waiting: Write[] = [];
  private isGathering = false;

  constructor(
    private readonly locks: { readonly token?: string },
    private readonly connect: (timeoutMs: number) => Promise<Connection | undefined>,
  ) {}

  /** Resolves to nothing if nothing was written, and the caller must use a transaction of its own. */
  add(keyLock: KeyLock, statements: Statement[]): Promise<Reply[] | undefined> {
    const write = { ...deferred<Reply[] | undefined>(), keyLock, statements };
    this.waiting.push(write);
    if (!this.isGathering) void leaveScopes(() => this.gather());
    return write.promise;
  }

  private async gather(): Promise<void> {
    this.isGathering = true;
    await nextTurn();
    while (this.waiting.length > 0) {
      const connection = await this.connect(this.waiting[0].keyLock.timeoutMs).catch(ignore);
      const { token } = this.locks;
      const batch = this.waiting.splice(0, connection ? MAX_BATCH : Infinity).filter((write) => {
        const { keyLock } = write;
        if (connection && token && keyLock.token === token && !keyLock.isReleased) return true;
        return void write.resolve(undefined);
      });
      if (batch.length > 0) void this.commit(connection!, token!, batch);
      else if (connection?.hasBegun) void connection.rollBack();
      else connection?.release();
    }
    this.isGathering = false;
  }

  private async commit(connection: Connection, token: string, batch: Write[]): Promise<void> {
    const locks = batch.map(({ keyLock }) => keyLock.key!.lock);
    const all: Statement[] = [
      [`${connection.hasBegun ? 'SET TRANSACTION' : 'BEGIN'} ISOLATION LEVEL READ COMMITTED`],
      proveKeys(locks, connection.isLoan ? '' : token),
    ];
    let at = all.length;
    let timeoutMs = 0;
    for (const { keyLock, statements, promise } of batch) {
      all.push(...statements);
      timeoutMs = Math.max(timeoutMs, keyLock.timeoutMs);
      keyLock.writing = promise;
    }
    const commitAt = all.push(CHECK_DEFERRED);
    const replies: Reply[] = [];
    try {
      await connection.sendWithin(timeoutMs, [...all, connection.ending('COMMIT')], replies);
      connection.release();
      for (const write of batch) write.resolve(replies.slice(at, (at += write.statements.length)));
    } catch (error) {
      await connection.rollBack();
      // A write that may have been committed must not be sent again.
      const isUndone = sqlState(error) && replies.length < commitAt;
      for (const { resolve, reject } of batch)
        if (isUndone) resolve(undefined);
        else reject(error);
    }
    for (const { keyLock } of batch) keyLock.writing = undefined;
  }
}
