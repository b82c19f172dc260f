import { unavailable } from '../../core/exception.js';
import { KeyTable } from './key-table.js';
import { KEYS, STEPS } from './migration.js';
import type { Database } from '../connection/pg.js';
import type { Pool } from '../connection/pool.js';
import { StepTable } from './step-table.js';
import { openTable, UnsafeTableError } from './open-table.js';

/** The two tables. An app that lacks the second and may not create it runs until it calls `step()`. */
export class Tables {
  steps?: StepTable;

  private constructor(
    readonly keys: KeyTable,
    private readonly openSteps: () => Promise<string>,
  ) {}

  static async open(pool: Pool, database: Database): Promise<Tables> {
    const keys = new KeyTable(await openTable(pool, database, KEYS));
    const tables = new Tables(keys, () => openTable(pool, database, STEPS));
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

  async findSteps(): Promise<StepTable | undefined> {
    await this.requireSteps().catch(({ cause }: Error) => {
      if (cause instanceof UnsafeTableError) throw cause;
    });
    return this.steps;
  }
}
