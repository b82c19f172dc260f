export const TABLE = 'idempotency_keys';

/** Stands in for TypeORM's `QueryRunner`, so that apps without TypeORM can compile these types. */
export interface MigrationRunner {
  query(sql: string): Promise<unknown>;
  connection: { options: object };
}

export function quoted(identifier: string): string {
  return `"${identifier.replaceAll('"', '""')}"`;
}

export function tableName(dataSourceOptions: object): string {
  const { schema } = dataSourceOptions as { schema?: string };
  return schema ? `${quoted(schema)}.${TABLE}` : TABLE;
}

/** Keys compare byte by byte, which is faster and survives changes in the system's collations. */
export function createTableSql(table: string): string[] {
  return [
    `CREATE TABLE IF NOT EXISTS ${table} (
      client_id text COLLATE "C" NOT NULL,
      key text COLLATE "C" NOT NULL,
      fingerprint bytea NOT NULL,
      status smallint NOT NULL,
      headers json NOT NULL,
      body bytea NOT NULL,
      created_at timestamptz NOT NULL,
      expires_at timestamptz NOT NULL,
      PRIMARY KEY (client_id, key)
    )`,
    `CREATE INDEX IF NOT EXISTS ${TABLE}_expires_at ON ${table} (expires_at)`,
  ];
}

/** For teams that run their own migrations. With the table in place, the module runs no DDL. */
export class CreateIdempotencyKeys1798675200000 {
  readonly name = 'CreateIdempotencyKeys1798675200000';

  async up(runner: MigrationRunner): Promise<void> {
    for (const sql of createTableSql(tableName(runner.connection.options))) await runner.query(sql);
  }

  async down(runner: MigrationRunner): Promise<void> {
    await runner.query(`DROP TABLE ${tableName(runner.connection.options)}`);
  }
}
