import { messageOf, unavailable } from '../../core/exception.js';
import { logger } from '../../core/log.js';
import { KeyTable } from './key-table.js';
import { createIndexesSql, KEYS, STEPS } from './migration.js';
import type { Database } from '../connection/pg.js';
import type { Statement } from '../connection/pipeline.js';
import type { Pool } from '../connection/pool.js';
import { StepTable } from './step-table.js';
import { SCHEMA_LOCK } from './lock-id.js';
import { openTable, UnsafeTableError } from './open-table.js';

/** The two tables. An app that lacks the second and may not create it runs until it calls `step()`. */
export class Tables {
  steps?: StepTable;

  private constructor(
    readonly keys: KeyTable,
    private readonly openKeys: () => Promise<string>,
    private readonly openSteps: () => Promise<string>,
  ) {}

  static async open(pool: Pool, database: Database): Promise<Tables> {
    const openKeys = (): Promise<string> => openTable(pool, database, KEYS);
    const tables = new Tables(new KeyTable(await openKeys()), openKeys, async () =>
      withIndexes(pool, await openTable(pool, database, STEPS)),
    );
    await tables.findSteps();
    return tables;
  }

  /** Looks again if it was missing, since a migration may have run. The error names the fix. */
  async requireSteps(): Promise<StepTable> {
    try {
      return (this.steps ??= new StepTable(await this.openSteps(), this.keys.table));
    } catch (error) {
      throw unavailable('The store cannot keep steps', error);
    }
  }

  /** Creates those that have been dropped, and resolves to the names of both. */
  async reopen(): Promise<string[]> {
    return [await this.openKeys(), await this.openSteps()];
  }

  async findSteps(): Promise<StepTable | undefined> {
    await this.requireSteps().catch(({ cause }: Error) => {
      if (cause instanceof UnsafeTableError) throw cause;
    });
    return this.steps;
  }
}

/** Version 0.2 created the table of steps without them. All works that way too, only slower. */
async function withIndexes(pool: Pool, table: string): Promise<string> {
  const names = Object.keys(STEPS.indexes).map((suffix) => `to_regclass($1 || '_${suffix}')`);
  const [{ rows }] = await pool.sendAlone([`SELECT num_nulls(${names.join()})::text`, table]);
  if (rows[0][0] === '0') return table;
  await pool
    .sendAlone(
      ['SELECT pg_advisory_xact_lock($1)::text', SCHEMA_LOCK],
      // Every step waits while this waits for the table.
      [`SET LOCAL lock_timeout = '1s'`],
      ...createIndexesSql(STEPS, table).map((sql): Statement => [sql]),
    )
    .catch((error: unknown) =>
      logger.warn(
        `Cannot index ${table}, so unfinished() and resuming read all of it: ${messageOf(error)}. ` +
          'Add IndexIdempotencySteps1798848000000 to your migrations.',
      ),
    );
  return table;
}
