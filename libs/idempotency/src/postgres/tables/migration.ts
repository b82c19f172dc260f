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
  /** By the end of their names. */
  indexes: Record<string, string>;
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
  indexes: { expires_at: '(expires_at)' },
};

/** The position of the row that holds the call of a `@Resumable()` method. */
export const CALL = -1;

/** Cut to what a `Date` holds, so that a listed entry marks its own place. */
export const BEGAN = `date_trunc('milliseconds', started_at AT TIME ZONE 'UTC')`;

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
  indexes: {
    began: `((${BEGAN}), client_id, key) WHERE position = 0`,
    client: `(client_id, (${BEGAN}), key) WHERE position = 0`,
    due: `(expires_at) WHERE position = ${CALL}`,
  },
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
    ...createIndexesSql(shape, table),
    ...(shape === KEYS ? [compressSql(table)] : []),
  ];
}

/** lz4 stores a large answer three times as fast as the default. Not every server has it. */
function compressSql(table: string): string {
  const literal = (text: string): string => `'${text.replaceAll("'", "''")}'`;
  const alter = literal(`ALTER TABLE ${table} ALTER body SET COMPRESSION lz4`);
  return `DO ${literal(`BEGIN EXECUTE ${alter}; EXCEPTION WHEN syntax_error OR feature_not_supported THEN NULL; END`)}`;
}

/** The script that creates both tables, for any migration tool. It may be run again. */
export function idempotencyTablesSql(options: { schema?: string } = {}): string {
  const statements = [KEYS, STEPS].flatMap((shape) =>
    createTableSql(shape, tableName(shape, options)),
  );
  return statements.map((sql) => `${sql};\n`).join('');
}

export function createIndexesSql({ name, indexes }: TableShape, table: string): string[] {
  return Object.entries(indexes).map(
    ([suffix, columns]) => `CREATE INDEX IF NOT EXISTS ${name}_${suffix} ON ${table} ${columns}`,
  );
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

/** For a table of steps that version 0.2 created. */
export class IndexIdempotencySteps1798848000000 {
  readonly name = 'IndexIdempotencySteps1798848000000';

  up(runner: MigrationRunner): Promise<void> {
    return new CreateIdempotencySteps1798761600000().up(runner);
  }

  async down(runner: MigrationRunner): Promise<void> {
    const table = tableName(STEPS, runner.connection.options);
    for (const suffix of Object.keys(STEPS.indexes))
      await runner.query(`DROP INDEX ${table}_${suffix}`);
  }
}
