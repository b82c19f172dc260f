import { LATE, within } from '../core/async.js';
import type { Effects, Terms } from '../core/unit-of-work.js';
import { IdempotencyException } from '../core/exception.js';
import type { ClaimRequest, ClaimResult, IdempotencyStore } from '../core/store.js';
import type { Hold } from './locks/claim-queue.js';
import { refusalOf, sqlState } from './errors.js';
import { HandOver } from './safety-nets/hand-over.js';
import { Housekeeping } from './housekeeping.js';
import { readWhole } from './tables/key-table.js';
import { FunctionCatalog } from './safety-nets/session-state.js';
import { keyLock } from './locks/lock-id.js';
import { LockSession } from './locks/lock-manager.js';
import { NestedRun } from './claims/nested-run.js';
import type { Database } from './connection/pg.js';
import { Place } from './transaction/transaction-context.js';
import { Pool } from './connection/pool.js';
import { RequestClaim } from './claims/request-claim.js';
import { RequestEffects } from './claims/request-unit-of-work.js';
import { readOperations } from './tables/step-table.js';
import { survey } from './connection/server-info.js';
import { Tables } from './tables/tables.js';
import { type Shared, Workspace } from './transaction/request-transaction.js';

const UNTRANSLATABLE_CHARACTER = '22P05';

/** Keeps keys in the app's own database, so that a record commits with the business writes. */
export class PostgresStore extends Housekeeping implements IdempotencyStore {
  private constructor(
    readonly shared: Shared,
    tables: Tables,
  ) {
    super(shared, tables);
  }

  static async connect(database: Database): Promise<PostgresStore> {
    const pool = new Pool(database);
    const tables = await Tables.open(pool, database);
    const facts = await survey(pool, database);
    const locks = new LockSession(database.pool, facts, tables.keys, pool);
    const [handOver, catalog] = [new HandOver(), new FunctionCatalog()];
    return new PostgresStore({ pool, locks, survey: facts, handOver, catalog }, tables);
  }

  begin({ mayJoin, timeoutMs, isolationLevel }: Terms): Effects {
    const { shared } = this;
    const caller = mayJoin ? Place.current(shared) : undefined;
    if (caller && caller.workspace.stack.state !== 'ending') {
      caller.workspace.assertIsolation(isolationLevel);
      return new NestedRun(caller, this.tables.keys);
    }
    isolationLevel ??= shared.survey.isolationLevel;
    return new RequestEffects(
      new Workspace(shared, { timeoutMs, isolationLevel, isSecond: false }),
    );
  }

  async claim(request: ClaimRequest): Promise<ClaimResult> {
    const { id, timeoutMs, patienceMs } = request;
    const effects = request.effects ?? this.begin({ timeoutMs, mayJoin: false });
    const key = id && { id, lock: keyLock(id) };
    const hold: Hold = { key, timeoutMs, isCovered: false, isReleased: false };
    let result: ClaimResult | typeof LATE | undefined;
    try {
      if (effects instanceof NestedRun) return await effects.claim(request);
      result = await within(patienceMs, this.claimAlone(hold, effects as RequestEffects, request));
      if (result !== LATE) return result;
      throw new Error(`The database did not answer within ${Math.round(patienceMs)} ms`);
    } catch (error) {
      if (sqlState(error) !== UNTRANSLATABLE_CHARACTER)
        throw refusalOf('The store is unavailable', error);
      const reason =
        "The idempotency key or the client's id has a character that the database's encoding lacks.";
      throw new IdempotencyException('idempotency_key_invalid', reason);
    } finally {
      if (typeof result !== 'object' || result.state !== 'claimed') this.shared.locks.release(hold);
    }
  }

  async close(): Promise<void> {
    await this.shared.locks.close();
    await this.shared.pool.idle();
  }

  private async claimAlone(
    hold: Hold,
    effects: RequestEffects,
    { ttlMs }: ClaimRequest,
  ): Promise<ClaimResult> {
    const { locks, pool } = this.shared;
    const { isWon, found } = await locks.claim(hold);
    // A record means replay whoever holds the lock, so replays never conflict with each other.
    if (typeof found !== 'string') return { state: 'finished', record: found };
    if (found === 'large') {
      const record = readWhole(
        (await pool.sendAlone(this.tables.keys.lookUpWhole(hold.key!.id)))[0],
      );
      return typeof record === 'string' ? { state: 'in_flight' } : { state: 'finished', record };
    }
    if (!isWon) return { state: 'in_flight' };

    let begun;
    if (found === 'unfinished') {
      const steps = await this.tables.requireSteps();
      const replies = await locks.send(hold, [steps.lookUpResumable(hold.key!.id)]);
      if (!replies) return { state: 'in_flight' };
      [begun] = readOperations(replies[0]);
      if (!begun) return { state: 'unknown' };
    }
    const won = { hold, ttlMs, begun, isExpired: found === 'expired' };
    return { state: 'claimed', claim: new RequestClaim(effects, this.tables, won) };
  }
}
