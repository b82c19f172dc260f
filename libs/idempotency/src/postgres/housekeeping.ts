import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../core/async.js';
import type {
  DueQuery,
  FoundKey,
  RecordId,
  StoredOperation,
  UnfinishedPage,
} from '../core/store.js';
import { readWhole } from './tables/key-table.js';
import { lockIdOf } from './tables/lock-id.js';
import { HELD_LOCKS } from './locks/lock-statements.js';
import type { Reply } from './connection/pipeline.js';
import { IN_INDEX_ORDER, readOperations } from './tables/step-table.js';
import type { Tables } from './tables/tables.js';
import type { StoreContext } from './store-context.js';

/** Small enough that a request reusing one of the rows waits only milliseconds. */
const BATCH_SIZE = 1_000;

/** Pruning rests this many times as long as it works, to leave the database to requests. */
const PRUNE_REST_FACTOR = 4;

/** What the store does outside any request. */
export class Housekeeping {
  constructor(
    protected readonly store: StoreContext,
    protected readonly tables: Tables,
  ) {}

  async find(id: RecordId, mayRepeat = true): Promise<FoundKey | undefined> {
    await this.store.locks.flush();
    // The locks come first: an owner commits before it unlocks.
    const [held, lookup] = await this.store.pool.sendAlone(
      HELD_LOCKS,
      this.tables.keys.lookUpWhole(id),
    );
    const found = readWhole(lookup);
    if (typeof found !== 'string') return { state: 'finished', record: found };
    const operation = found === 'unfinished' ? await this.readOperation(id) : undefined;
    if (locksIn(held).has(lockIdOf(id)))
      return { state: 'in_flight', ...(operation && { operation }) };
    if (found !== 'unfinished') return undefined;
    // Its steps are gone if it has ended since the look-up.
    return operation || !mayRepeat ? { state: 'unfinished', operation } : this.find(id, false);
  }

  async forget(id: RecordId): Promise<boolean> {
    const { keys, steps } = this.tables;
    await this.store.locks.flush();
    const orphans = steps ? [steps.deleteOrphans(id.clientId, id.key)] : [];
    const [{ rowCount }] = await this.store.pool.sendAlone(keys.deleteLive(id), ...orphans);
    return rowCount > 0;
  }

  async forgetClient(clientId: string): Promise<number> {
    const { pool } = this.store;
    const steps = await this.tables.findSteps();
    let removed = 0;
    for (let after = ''; ;) {
      const [{ rows }] = await pool.sendAlone(
        this.tables.keys.deleteOfClient(clientId, after, BATCH_SIZE),
      );
      for (const [key, isDeleted] of rows as string[][]) {
        if (isDeleted === 'true' || (await this.forget({ clientId, key }))) removed++;
        after = key;
      }
      if (rows.length < BATCH_SIZE) break;
    }
    if (steps) await pool.sendAlone(steps.deleteOrphans(clientId));
    return removed;
  }

  /** Only the test kit's `resetKeys()` calls this. */
  async reset(): Promise<void> {
    await this.store.locks.flush();
    for (const table of await this.tables.reopen()) {
      await this.store.pool.sendAlone([`DELETE FROM ${table}`]);
    }
  }

  async unfinished(page: UnfinishedPage): Promise<StoredOperation[]> {
    const { pool, locks } = this.store;
    const steps = await this.tables.requireSteps();
    await locks.flush();
    const running = locksIn((await pool.sendAlone(HELD_LOCKS))[0]);
    const [, listed] = await pool.sendAlone(
      IN_INDEX_ORDER,
      steps.list({ ...page, limit: page.limit + running.size }),
    );
    return readOperations(listed)
      .filter(({ id }) => !running.has(lockIdOf(id)))
      .slice(0, page.limit);
  }

  async takeDue(query: DueQuery): Promise<RecordId[]> {
    const steps = await this.tables.requireSteps();
    const [, { rows }] = await this.store.pool.sendAlone(IN_INDEX_ORDER, steps.takeDue(query));
    return (rows as string[][]).map(([clientId, key]) => ({ clientId, key }));
  }

  async prune(stop: AbortSignal): Promise<number> {
    const { pool } = this.store;
    const { keys, steps } = this.tables;
    let removed = 0;
    while (!stop.aborted) {
      const start = performance.now();
      const [{ rowCount }] = await pool.sendAlone(keys.pruneBatch(BATCH_SIZE));
      removed += rowCount;
      if (rowCount < BATCH_SIZE) break;
      const restMs = (performance.now() - start) * PRUNE_REST_FACTOR;
      await sleep(restMs, undefined, { signal: stop }).catch(ignore);
    }
    if (steps && !stop.aborted) await pool.sendAlone(steps.deleteOrphans());
    return removed;
  }

  /** On the pool: results can be large, and would hold up every other key on the lock connection. */
  protected async readOperation(id: RecordId): Promise<StoredOperation | undefined> {
    const steps = await this.tables.requireSteps();
    return readOperations((await this.store.pool.sendAlone(steps.lookUp(id)))[0])[0];
  }
}

function locksIn({ rows }: Reply): Set<string | null> {
  return new Set(rows.map(([lock]) => lock));
}
