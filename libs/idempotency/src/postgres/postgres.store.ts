import { LATE, within } from '../core/async.js';
import type { UnitOfWork, Terms } from '../core/unit-of-work.js';
import { IdempotencyException } from '../core/exception.js';
import {
  type ClaimRequest,
  type ClaimResult,
  type IdempotencyStore,
  RESUMED_STATUS,
} from '../core/store.js';
import type { KeyLock } from './locks/claim-queue.js';
import { refusalOf, sqlState } from './errors.js';
import { Housekeeping } from './housekeeping.js';
import { readWhole } from './tables/key-table.js';
import { SafetyNets } from './safety-nets/safety-nets.js';
import { Requests } from './session.js';
import type { StoreContext } from './store-context.js';
import { lockIdOf } from './tables/lock-id.js';
import { LockManager } from './locks/lock-manager.js';
import { NestedRun } from './claims/nested-run.js';
import type { Database } from './connection/pg.js';
import { TransactionContext } from './transaction/transaction-context.js';
import { Pool } from './connection/pool.js';
import { RequestClaim } from './claims/request-claim.js';
import { RequestUnitOfWork } from './claims/request-unit-of-work.js';
import { readServerInfo } from './connection/server-info.js';
import { Tables } from './tables/tables.js';
import { RequestTransaction } from './transaction/request-transaction.js';

const UNTRANSLATABLE_CHARACTER = '22P05';

/** Keeps keys in the app's own database, so that a record commits with the business writes. */
export class PostgresStore extends Housekeeping implements IdempotencyStore {
  /** One turn gathers too few. More gain little, and delay a request beside busy routes. */
  readonly batchTurns = 2;
  /** What a data layer joins. */
  readonly requests: Requests;

  private constructor(
    store: StoreContext,
    tables: Tables,
    private readonly nets: SafetyNets,
  ) {
    super(store, tables);
    this.requests = new Requests(store, (sql) => nets.analyzer.mayChangeSession(sql));
  }

  static async connect(database: Database): Promise<PostgresStore> {
    const pool = new Pool(database);
    const tables = await Tables.open(pool, database);
    const serverInfo = await readServerInfo(pool, database);
    const nets = await SafetyNets.open((statements) => pool.sendAlone(...statements));
    const locks = new LockManager(serverInfo, tables.keys, pool);
    return new PostgresStore({ pool, locks, serverInfo }, tables, nets);
  }

  begin({ mayJoin, timeoutMs, isolationLevel, settings = [] }: Terms): UnitOfWork {
    const { store } = this;
    const caller = mayJoin ? TransactionContext.current(store) : undefined;
    if (caller && (caller.isLate || !caller.transaction.stack.isClosed)) {
      caller.transaction.assertIsolation(isolationLevel);
      return new NestedRun(caller, this.tables.keys);
    }
    isolationLevel ??= store.serverInfo.isolationLevel;
    const terms = {
      purpose: 'request',
      timeoutMs,
      isolationLevel,
      isSecond: false,
      settings,
    } as const;
    return new RequestUnitOfWork(new RequestTransaction(store, terms, this.nets.createHooks));
  }

  async claim(request: ClaimRequest): Promise<ClaimResult> {
    const { id, timeoutMs, patienceMs } = request;
    const unitOfWork = request.unitOfWork ?? this.begin({ timeoutMs, mayJoin: false });
    const key = id && { id, lock: lockIdOf(id) };
    const keyLock: KeyLock = { key, timeoutMs, isCovered: false, isReleased: false };
    let result: ClaimResult | typeof LATE | undefined;
    try {
      if (unitOfWork instanceof NestedRun) return await unitOfWork.claim(request);
      result = await within(
        patienceMs,
        this.claimAlone(keyLock, unitOfWork as RequestUnitOfWork, request),
      );
      if (result !== LATE) return result;
      throw new Error(`The database did not answer within ${Math.round(patienceMs)} ms`);
    } catch (error) {
      if (sqlState(error) !== UNTRANSLATABLE_CHARACTER)
        throw refusalOf('The store is unavailable', error);
      const reason =
        "The idempotency key or the client's id has a character that the database's encoding lacks.";
      throw new IdempotencyException('idempotency_key_invalid', reason);
    } finally {
      if (typeof result !== 'object' || result.state !== 'claimed') {
        this.store.locks.release(keyLock);
        if (result !== LATE) await this.store.locks.leavePoolerIfIdle();
      }
    }
  }

  async close(): Promise<void> {
    await this.store.locks.close();
    await this.store.pool.idle();
  }

  private async claimAlone(
    keyLock: KeyLock,
    unitOfWork: RequestUnitOfWork,
    { ttlMs }: ClaimRequest,
  ): Promise<ClaimResult> {
    const { locks, pool } = this.store;
    const { isWon, found } = await locks.claim(keyLock);
    // A record means replay whoever holds the lock, so replays never conflict with each other.
    if (typeof found !== 'string') return { state: 'finished', record: found };
    let resumed;
    if (found === 'large' || (found === 'resumed' && isWon)) {
      const record = readWhole(
        (await pool.sendAlone(this.tables.keys.lookUpWhole(keyLock.key!.id)))[0],
      );
      if (typeof record === 'string') return { state: 'in_flight' };
      if (record.answer.status !== RESUMED_STATUS) return { state: 'finished', record };
      resumed = record;
    }
    if (!isWon) return { state: 'in_flight' };

    const begun = found === 'unfinished' ? await this.readOperation(keyLock.key!.id) : undefined;
    if (found === 'unfinished' && !begun) return { state: 'unknown' };
    const won = { keyLock, ttlMs, begun, resumed, isExpired: found === 'expired' };
    return { state: 'claimed', claim: new RequestClaim(unitOfWork, this.tables, won) };
  }
}
