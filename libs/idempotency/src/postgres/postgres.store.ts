import { setTimeout as sleep } from 'node:timers/promises';
import type { DataSource } from 'typeorm';
import { ignore } from '../core/async.js';
import type {
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  RecordId,
} from '../core/store.js';
import type { Reply, Statement } from '../transaction/batch.js';
import { DataSourceJoin } from '../transaction/data-source-join.js';
import type { Frame } from '../transaction/frame.js';
import { runOutside } from '../transaction/outside.js';
import { pgError } from '../transaction/pg.js';
import { Pool } from '../transaction/pool.js';
import { STATEMENT_IS_GONE } from '../transaction/prepared.js';
import { RequestTransaction } from '../transaction/request-transaction.js';
import { inquire, type Recorder, type Send } from './inquiry.js';
import { KeyTable, readStoredRecord } from './key-table.js';
import { keyLock } from './lock-id.js';
import { type LockStatement, lockStatement } from './lock-statement.js';
import { SavepointClaim, TransactionClaim } from './postgres.claims.js';
import { survey, type Survey } from './survey.js';

/** Small enough that a request reusing one of the rows waits only milliseconds. */
const PRUNE_BATCH_SIZE = 1_000;

/** Pruning rests this many times as long as it works, to leave the database to requests. */
const PRUNE_REST_FACTOR = 4;

const HOUSEKEEPING_PATIENCE_MS = 30_000;

export class PostgresStore implements IdempotencyStore {
  private readonly join: DataSourceJoin;
  private readonly pool: Pool;
  private readonly keys: KeyTable;
  private readonly lock: LockStatement;

  private constructor(
    dataSource: DataSource,
    private readonly server: Survey,
  ) {
    this.join = new DataSourceJoin(dataSource);
    this.pool = new Pool(dataSource);
    this.keys = new KeyTable(server.table);
    this.lock = lockStatement(server.checksClient);
  }

  static async open(dataSource: DataSource): Promise<PostgresStore> {
    return new PostgresStore(dataSource, await survey(dataSource));
  }

  claim(request: ClaimRequest): Promise<ClaimResult> {
    const base = request.mayJoin ? this.join.currentFrame() : undefined;
    return base ? this.claimWithin(base, request) : this.claimAlone(request);
  }

  async find(id: RecordId): Promise<FoundKey | undefined> {
    const record = readStoredRecord(await this.sendAlone(this.keys.lookUpWithTimes(id)));
    return record && { state: 'finished', record };
  }

  async forget(id: RecordId): Promise<boolean> {
    return (await this.sendAlone(this.keys.deleteLive(id))).rowCount > 0;
  }

  async prune(stop: AbortSignal): Promise<number> {
    let removed = 0;
    while (!stop.aborted) {
      const start = performance.now();
      const { rowCount } = await this.sendAlone(this.keys.pruneBatch(PRUNE_BATCH_SIZE));
      removed += rowCount;
      if (rowCount < PRUNE_BATCH_SIZE) break;
      const restMs = (performance.now() - start) * PRUNE_REST_FACTOR;
      await sleep(restMs, undefined, { signal: stop }).catch(ignore);
    }
    return removed;
  }

  async outsideTransaction<T>(work: () => T | Promise<T>, timeoutMs: number): Promise<T> {
    const terms = { isolationLevel: this.server.isolationLevel, timeoutMs };
    return runOutside(this.join, this.pool, terms, work);
  }

  close(): Promise<void> {
    return this.pool.idle();
  }

  private async claimAlone(request: ClaimRequest): Promise<ClaimResult> {
    const { id, timeoutMs, patienceMs, isWorking } = request;
    const isolationLevel = request.isolationLevel ?? this.server.isolationLevel;
    const deadline = performance.now() + patienceMs;
    const lease = await this.pool.leaseForClaim(patienceMs);
    const send: Send = (statements) =>
      lease.sendWithin(Math.max(deadline - performance.now(), 1), statements);
    const transaction = new RequestTransaction(this.join, lease, {
      isolationLevel,
      timeoutMs,
      isWorking,
    });

    const inquiry = { lock: this.lock(id, timeoutMs), frame: transaction.root, send };
    try {
      const found = await inquire(this.keys, request, inquiry, [
        `BEGIN ISOLATION LEVEL ${isolationLevel}`,
      ]);
      if (found.state === 'free') {
        // A role that the handler assumed lasts until the commit, and may have no right to the table.
        const ownRole: Statement = [`SELECT set_config('role', $1, true)`, this.server.role];
        const recorder: Recorder = (record) =>
          transaction.mayHaveSetRole
            ? [ownRole, ...found.recorder(record)]
            : found.recorder(record);
        return {
          state: 'claimed',
          claim: new TransactionClaim(this.join, transaction.root, recorder),
        };
      }
      // The answer need not wait for this; shutdown does.
      this.pool.passOn(lease);
      return found;
    } catch (error) {
      void lease.rollBack();
      // With 40001, the probe met a record committed after the snapshot. A new attempt will see it.
      if (!['40001', STATEMENT_IS_GONE].includes(pgError(error).code ?? '')) throw error;
      return this.claimAlone({ ...request, patienceMs: deadline - performance.now() });
    }
  }

  private claimWithin(base: Frame, request: ClaimRequest): Promise<ClaimResult> {
    const { transaction } = base;
    transaction.assertIsolation(request.isolationLevel);
    const claim = async (): Promise<ClaimResult> => {
      const frame = await transaction.open('scoped', request);
      const lock: Statement = ['SELECT pg_try_advisory_xact_lock($1)', keyLock(request.id!)];
      const send: Send = (statements) => transaction.send(statements);
      const found = await inquire(this.keys, request, { lock, frame, send }).catch(
        async (error: unknown) => {
          await transaction.rollBack(frame);
          throw error;
        },
      );
      if (found.state === 'free') {
        return { state: 'claimed', claim: new SavepointClaim(this.join, frame, found.recorder) };
      }
      await transaction.rollBack(frame);
      return found;
    };
    return transaction.inTurn(base, 'write', claim, () => this.claimAlone(request));
  }

  /** One statement on the primary, in a transaction of its own. */
  private async sendAlone(statement: Statement): Promise<Reply> {
    const lease = await this.pool.lease(HOUSEKEEPING_PATIENCE_MS);
    try {
      const batch: Statement[] = [['BEGIN ISOLATION LEVEL READ COMMITTED'], statement, ['COMMIT']];
      const [, reply] = await lease.sendWithin(HOUSEKEEPING_PATIENCE_MS, batch);
      lease.release();
      return reply;
    } catch (error) {
      await lease.rollBack();
      throw error;
    }
  }
}
