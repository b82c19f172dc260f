import fc from 'fast-check';
import pg from 'pg';
import { sendPipeline } from '../../libs/idempotency/src/postgres/connection/pipeline.js';
import { createDatabase } from '../support/database.js';
import { useApp } from '../support/suite.js';
import { until } from '../support/waiting.js';

describe('one round trip', () => {
  let client;
  beforeAll(async () => {
    client = new pg.Client((await createDatabase()).directUrl);
    await client.connect();
  });
  afterAll(() => client.end());

  async function send(query, values) {
    let trips = 0;
    const count = () => trips++;
    const pipeline = { internal: [[`SELECT 'ours'`]], app: { query, values }, replies: [] };
    client.connection.on('readyForQuery', count);
    const result = await sendPipeline(client, pipeline);
    client.connection.off('readyForQuery', count);
    expect(pipeline.replies).toMatchObject([{ command: 'SELECT', rowCount: 1, rows: [['ours']] }]);
    return { trips, rows: rowsOf(result) };
  }
  const rowsOf = (result) => [result].flat().map(({ rows }) => rows);
  const text = 'SELECT $1::int AS n';
  const types = { getTypeParser: () => (value) => `parsed ${value}` };

  test.each([
    ['text', 1, text, [1]],
    ['an object with its values', 1, { text, values: [1] }, undefined],
    ['an object and values', 1, { text, name: undefined, rowMode: 'array', types }, [1]],
    ['two statements', 2, { text: 'SELECT 1 AS a; SELECT 2 AS b' }, undefined],
    ['pages of rows', 2, { text: 'SELECT generate_series(1, 3)', rows: 2 }, undefined],
  ])(
    'a query given as %s takes %i round trips, and gives what pg does',
    async (_, trips, query, values) => {
      const sent = await send(Object.freeze(query), values);
      expect(sent.rows).toEqual(rowsOf(await client.query(query, values)));
      expect(sent.trips).toBe(trips);
    },
  );

  test("any text and bytes arrive as they are, in our statements and in the app's", () => {
    const times = fc.constantFrom(1, 300, 70_000);
    const text = fc
      .tuple(fc.string({ unit: fc.constantFrom(...'a\x01\x7f\x80ÿĀ€😀'), maxLength: 3 }), times)
      .map(([piece, count]) => piece.repeat(count));
    const bytes = fc
      .tuple(fc.uint8Array({ maxLength: 3 }), times)
      .map(([piece, count]) => Buffer.alloc(piece.length * count, piece.length ? piece : 0));
    const arrives = async (literal, first, middle, last) => {
      const sql = `SELECT '${literal}', encode($1::bytea, 'hex'), $2::text, encode($3::bytea, 'hex')`;
      const values = [first, middle, last];
      const app = { query: { text: sql, rowMode: 'array' }, values };
      const pipeline = { internal: [[sql, ...values]], app, replies: [] };
      const { rows } = await sendPipeline(client, pipeline);
      const sent = [[literal, first.toString('hex'), middle, last.toString('hex')]];
      expect([pipeline.replies[0].rows, rows]).toEqual([sent, sent]);
    };
    return fc.assert(fc.asyncProperty(text, bytes, text, bytes, arrives), {
      seed: 1,
      numRuns: 40,
      endOnFailure: true,
    });
  });

  test('a named query shares a round trip once it is prepared, and not if that failed', async () => {
    const query = { name: 'mine', text: 'SELECT count(*)::int FROM later' };
    await expect(send(query)).rejects.toMatchObject({ code: '42P01' });
    await client.query('CREATE TABLE later ()');
    const rows = [[{ count: 0 }]];
    expect([await send(query), await send(query)]).toEqual([
      { trips: 2, rows },
      { trips: 1, rows },
    ]);
  });
});

describe("the app's own INSERT", () => {
  const t = useApp({ typeorm: { poolSize: 1 } });
  const isPooled = !!process.env.TEST_PGBOUNCER;
  let table;
  let tables = 0;
  beforeEach(() => void (table = `table_${++tables}`));

  const text = () => `INSERT INTO ${table}(a, b) VALUES ($1, DEFAULT) RETURNING a, b`;
  const preparedCount = async (name = table) =>
    (
      await t.dataSource.query(`SELECT FROM pg_prepared_statements WHERE statement LIKE $1`, [
        `INSERT INTO ${name}(%`,
      ])
    ).length;
  const insertOn = (manager, value) => manager.query(text(), [value]);
  async function post(handler) {
    t.script.handler = ({ dataSource }) => handler(dataSource);
    const { status, json } = await t.post('/run');
    expect(status).toBe(201);
    return json;
  }
  const insert = (value) => post((dataSource) => insertOn(dataSource, value));

  /** After six runs, Postgres keeps one plan for all values. */
  async function warmUp(columns, value) {
    await t.sql(`CREATE TABLE ${table} (${columns})`);
    for (let run = 0; run < 7; run++) await insert(value);
    await t.sql(`DELETE FROM ${table}`);
  }

  test("is prepared once, a repository's too, but never through a pooler", async () => {
    await warmUp('a int, b int', 1);
    await post((dataSource) => dataSource.manager.save('Charge', { amount: 1 }));
    const counts = [await preparedCount(), await preparedCount('"charges"')];
    expect(counts).toEqual(isPooled ? [0, 0] : [1, 1]);
  });

  test.each([
    ['timestamp', 'timestamptz', '2020-01-01T12:00:00+05:00'],
    ['real', 'double precision', '1.23456789012'],
    ['int', 'bigint', '9007199254740993'],
    ['varchar(3)', 'varchar(9)', 'longer'],
  ])('follows a column that changes from %s to %s', async (from, to, value) => {
    await warmUp(`a ${from}, b int`, null);
    await t.sql(`ALTER TABLE ${table} ALTER a TYPE ${to}`);
    const control = await insertOn(t.dataSource, value);
    expect(await insert(value)).toEqual(JSON.parse(JSON.stringify(control)));
    expect([await t.count(table), await t.count(`${table} WHERE a = $1`, [value])]).toEqual([2, 2]);
  });

  test.each([
    ['a new default', () => `ALTER TABLE ${table} ALTER b SET DEFAULT 7`],
    ['a new table', () => `DROP TABLE ${table}; CREATE TABLE ${table} (b int DEFAULT 7, a int)`],
  ])('follows %s', async (_, change) => {
    await warmUp('a int, b int', 1);
    await t.sql(change());
    expect([await insert(2), await t.count(table)]).toEqual([[{ a: 2, b: 7 }], 1]);
  });

  test('waits for a migration that adds an index and then a column, and does not fail it', async () => {
    await warmUp('a int, b int', 1);
    const migration = new pg.Client(t.database.directUrl);
    await migration.connect();
    await migration.query(`BEGIN; CREATE INDEX ON ${table} (a)`);
    const inserted = insert(2);
    await until(() => t.count(`pg_locks WHERE relation = '${table}'::regclass AND NOT granted`));
    const altered = migration
      .query(`ALTER TABLE ${table} ADD c int; COMMIT`)
      .finally(() => migration.end());
    const [rows] = await Promise.all([inserted, altered]);
    expect([rows, await t.count(table)]).toEqual([[{ a: 2, b: null }], 1]);
  });

  test('does not wait for a partition that it does not write', async () => {
    await t.sql(`CREATE TABLE ${table} (a int, b int) PARTITION BY LIST (a);
      CREATE TABLE ${table}_old PARTITION OF ${table} FOR VALUES IN (1);
      CREATE TABLE ${table}_new PARTITION OF ${table} FOR VALUES IN (2)`);
    const vacuum = new pg.Client(t.database.directUrl);
    await vacuum.connect();
    await vacuum.query(`BEGIN; LOCK ${table}_old`);
    const isBlocked = () =>
      t.count(`pg_locks WHERE relation = '${table}_old'::regclass AND NOT granted`);
    let rows;
    const inserted = insert(2).then((answer) => (rows = answer));
    await until(() => rows || isBlocked());
    const early = rows;
    await vacuum.end().then(() => inserted);
    expect(early).toEqual([{ a: 2, b: null }]);
  });

  test("follows a domain's new default", async () => {
    await t.sql('CREATE DOMAIN fee AS int DEFAULT 1 CHECK (VALUE > 0)');
    await warmUp('a int, b fee', 1);
    await t.sql('ALTER DOMAIN fee SET DEFAULT 7');
    expect(await insert(2)).toEqual([{ a: 2, b: 7 }]);
  });

  const asTenant = (schema, value) =>
    post(async (dataSource) => {
      await dataSource.query(`SET LOCAL search_path = ${schema}, public`);
      // A step's transaction begins with the INSERT, and has the request's settings.
      return t.idempotency.step('insert', () => insertOn(dataSource, value));
    });

  test("goes to each tenant's table, whatever its types", async () => {
    await warmUp('a int, b int', 1);
    await t.sql(`CREATE SCHEMA acme; CREATE TABLE acme.${table} (a text, b int)`);
    const answers = [await asTenant('acme', 'x'), await insert(2), await asTenant('acme', '007')];
    expect(answers.map(([{ a }]) => a)).toEqual(['x', 2, '007']);
  });

  test('goes to a new table that hides the one it was prepared for', async () => {
    // The first schema of the default search_path is named after the user.
    await t.sql('CREATE SCHEMA postgres');
    await t.sql(`CREATE TABLE public.${table} (a int, b int)`);
    for (let run = 0; run < 7; run++) await insert(1);
    await t.sql(`CREATE TABLE postgres.${table} (a int, b int)`);
    await insert(2);
    const rows = await t.sql(`SELECT a FROM postgres.${table}`);
    await t.sql('DROP SCHEMA postgres CASCADE');
    expect(rows).toEqual([{ a: 2 }]);
  });

  test('works in an inner transaction that rolls back, and after a change in mid-request', async () => {
    await warmUp('a int, b int', 1);
    await t.sql(`ALTER TABLE ${table} ADD c int`);
    await post(async (dataSource) => {
      const undone = (manager) => insertOn(manager, 1).then(() => Promise.reject(new Error('No')));
      await expect(dataSource.transaction(undone)).rejects.toThrow('No');
      await dataSource.query(`ALTER TABLE ${table} ALTER a TYPE text`);
      return insertOn(dataSource, 'kept');
    });
    expect(await t.sql(`SELECT a FROM ${table}`)).toEqual([{ a: 'kept' }]);
  });

  test('gives its own errors, which the handler can catch', async () => {
    const codeOf = (value) =>
      post((dataSource) =>
        insertOn(dataSource, value).catch(({ code }) =>
          insertOn(dataSource, 3).then(() => ({ code })),
        ),
      );
    await warmUp('a int UNIQUE, b int', null);
    await insert(1);
    expect(await codeOf(1)).toEqual({ code: '23505' });
    await t.sql(`DELETE FROM ${table} WHERE a = 3`);
    expect(await codeOf('x')).toEqual({ code: '22P02' });
    await insert(2);
    expect(await t.count(table)).toBe(3);
  });

  test('works for a table that comes late, and for a role that may not read it', async () => {
    const early = await post((dataSource) =>
      insertOn(dataSource, 1).catch(({ code }) => ({ code })),
    );
    expect(early).toEqual({ code: '42P01' });
    const role = `writer_${Date.now()}`;
    await t.sql(`CREATE TABLE ${table} (a int, b int, secret int); CREATE ROLE ${role};
      GRANT INSERT, SELECT (a, b) ON ${table} TO ${role}`);
    await post((dataSource) =>
      dataSource.query(`SET LOCAL ROLE ${role}`).then(() => insertOn(dataSource, 1)),
    );
    expect(await t.count(table)).toBe(1);
  });

  test('survives DISCARD ALL', async () => {
    await warmUp('a int, b int', 1);
    await t.dataSource.query('DISCARD ALL');
    expect([await insert(2), await t.count(table)]).toEqual([[{ a: 2, b: null }], 1]);
    // That connection prepares nothing more, so the next test gets another.
    (await t.dataSource.driver.master.connect()).release(true);
  });

  test('fills a cache of bounded size', async () => {
    await t.sql(`CREATE TABLE ${table} (${Array.from({ length: 110 }, (_, i) => `c${i} int`)})`);
    for (let column = 0; column < 110; column++)
      await post((dataSource) =>
        dataSource.query(`INSERT INTO ${table}(c${column}) VALUES ($1)`, [1]),
      );
    expect(await preparedCount()).toBeLessThanOrEqual(100);
    expect(await t.count(table)).toBe(110);
  });
});
