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
    return (this.steps ??= new StepTable(await this.openSteps(), this.keys.table));
  }

  async findSteps(): Promise<StepTable | undefined> {
    await this.requireSteps().catch((error: unknown) => {
      if (error instanceof UnsafeTableError) throw error;
    });
    return this.steps;
  }
}
