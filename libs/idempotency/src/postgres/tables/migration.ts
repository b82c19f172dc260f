/** Stands in for TypeORM's `QueryRunner`, so that apps without TypeORM can compile these types. */
export interface MigrationRunner {
  query(sql: string): Promise<unknown>;
  connection: { options: object };
}

export interface TableShape {
  name: string;
  migration: string;
  /** Keys compare byte by byte, which is faster and survives changes in the system's collations. */
  columns: Record<string, string>;
  primaryKey: string[];
  indexed: string[];
}

export const KEYS: TableShape = {
  name: 'idempotency_keys',
  migration: 'CreateIdempotencyKeys1798675200000',
  columns: {
    client_id: 'text COLLATE "C" NOT NULL',
    key: 'text COLLATE "C" NOT NULL',
    fingerprint: 'bytea NOT NULL',
    status: 'smallint NOT NULL',
    headers: 'json NOT NULL',
    body: 'bytea NOT NULL',
    created_at: 'timestamptz NOT NULL',
    expires_at: 'timestamptz NOT NULL',
  },
  primaryKey: ['client_id', 'key'],
  indexed: ['expires_at'],
};

export const STEPS: TableShape = {
  name: 'idempotency_steps',
  migration: 'CreateIdempotencySteps1798761600000',
  columns: {
    client_id: 'text COLLATE "C" NOT NULL',
    key: 'text COLLATE "C" NOT NULL',
    position: 'integer NOT NULL',
    name: 'text NOT NULL',
    operation_id: 'uuid NOT NULL',
    route: 'text NOT NULL',
    fingerprint: 'bytea NOT NULL',
    result: 'bytea',
    started_at: 'timestamptz NOT NULL',
    finished_at: 'timestamptz',
    expires_at: 'timestamptz NOT NULL',
  },
  primaryKey: ['client_id', 'key', 'position'],
  indexed: [],
};

export function quoted(identifier: string): string {
  return `"${identifier.replaceAll('"', '""')}"`;
}

export function tableName({ name }: TableShape, { schema }: { schema?: string }): string {
  return schema ? `${quoted(schema)}.${name}` : name;
}

export function createTableSql(shape: TableShape, table: string): string[] {
  const columns = Object.entries(shape.columns).map((column) => column.join(' '));
  return [
    `CREATE TABLE IF NOT EXISTS ${table} (${columns.join(', ')}, PRIMARY KEY (${shape.primaryKey.join(', ')}))`,
    ...shape.indexed.map(
      (column) => `CREATE INDEX IF NOT EXISTS ${shape.name}_${column} ON ${table} (${column})`,
    ),
  ];
}

/** For teams that run their own migrations. With the tables in place, the module runs no DDL. */
abstract class CreateTable {
  readonly name: string;

  constructor(private readonly shape: TableShape) {
    this.name = shape.migration;
  }

  async up(runner: MigrationRunner): Promise<void> {
    const table = tableName(this.shape, runner.connection.options);
    for (const sql of createTableSql(this.shape, table)) await runner.query(sql);
  }

  async down(runner: MigrationRunner): Promise<void> {
    await runner.query(`DROP TABLE ${tableName(this.shape, runner.connection.options)}`);
  }
}

export class CreateIdempotencyKeys1798675200000 extends CreateTable {
  constructor() {
    super(KEYS);
  }
}

export class CreateIdempotencySteps1798761600000 extends CreateTable {
  constructor() {
    super(STEPS);
  }
}
