import { randomBytes } from 'node:crypto';
import { Module } from '@nestjs/common';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { CreateIdempotencyKeys1798675200000, idempotencyTablesSql } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { PRUNE_LOCK } from '../../libs/idempotency/src/postgres/tables/lock-id.js';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { IS_LONG } from '../support/long-form.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

afterEach(closeApps);

const addExpired = (t, count) =>
  t.sql(`INSERT INTO idempotency_keys
           SELECT 'alice', 'old-' || n, '', 200, '{}', '', now(), now() - interval '1 hour'
           FROM generate_series(1, ${count}) n`);

describe('the table', () => {
  test('is logged and readable, keeps only a hash of the request, and counts expiry from the commit', async () => {
    const t = await oneApp();
    t.script.handler = ({ dataSource }) =>
      dataSource.query('SELECT now()::text, pg_sleep(0.2)').then(([row]) => row.now);
    const { text: began } = await t.post('/run', { key: 'k', body: { card: 'secret' } });
    const rows = await t.sql(
      `SELECT client_id, key, status, convert_from(body, 'UTF8') AS body, length(fingerprint) AS hash,
           (expires_at - created_at)::text AS ttl, created_at >= $1::timestamptz + '0.2 s' AS from_commit,
           (SELECT relpersistence FROM pg_class WHERE oid = k.tableoid) FROM idempotency_keys k`,
      [began],
    );
    expect(rows).toEqual([
      {
        client_id: 'alice',
        key: 'k',
        status: 201,
        body: began,
        hash: 32,
        ttl: '1 day',
        from_commit: true,
        relpersistence: 'p',
      },
    ]);
  });

  test('never has a live record overwritten, even by a writer that took no lock', async () => {
    const [t, held] = [await oneApp(), gate()];
    t.script.handler = ({ charges }) => charges.save({}).then(held.pass);
    const answer = t.post('/run', { key: 'k' });
    await held.reached;
    await t.sql(
      `INSERT INTO idempotency_keys VALUES ('alice', 'k', '', 200, '{}', 'first', now(), 'infinity')`,
    );
    held.open();
    expect([(await answer).status, await t.charges()]).toEqual([503, 0]);
    expect(await t.sql(`SELECT convert_from(body, 'UTF8') AS body FROM idempotency_keys`)).toEqual([
      { body: 'first' },
    ]);
  });

  test('is created safely when many instances start at once', async () => {
    const database = await createDatabase();
    const apps = await Promise.all(Array.from({ length: 8 }, () => oneApp({ database })));
    expect(await apps[0].records()).toBe(0);
  });

  test("lives in the data source's schema", async () => {
    const database = await createDatabase();
    await queryOnce(database.directUrl, 'CREATE SCHEMA "My App"');
    const t = await oneApp({ database, typeorm: { schema: 'My App', synchronize: true } });
    await t.post('/run');
    expect(await t.count('"My App".idempotency_keys')).toBe(1);
  });

  test('is left alone by synchronize and by migration:generate', async () => {
    const t = await oneApp();
    await t.post('/run');
    await t.dataSource.synchronize();
    expect((await t.dataSource.driver.createSchemaBuilder().log()).upQueries).toEqual([]);
    expect(await t.records()).toBe(1);
  });

  test('from the migration needs no DDL rights; without either, start-up says what to do', async () => {
    const database = await createDatabase();
    const url = new URL(database.directUrl);
    url.username = `app_${url.pathname.slice(1)}`;
    await queryOnce(
      database.directUrl,
      `CREATE ROLE ${url.username} LOGIN PASSWORD '${url.password}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC`,
    );
    const restricted = { database, typeorm: { url: url.href } };
    await expect(oneApp(restricted)).rejects.toThrow(/permission denied.*CreateIdempotencyKeys/);

    const migrations = [CreateIdempotencyKeys1798675200000];
    const admin = await new DataSource({
      type: 'postgres',
      url: database.url,
      entities: [Charge],
      migrations,
      synchronize: true,
    }).initialize();
    await admin.runMigrations();
    await expect(oneApp(restricted)).rejects.toThrow('GRANT SELECT, INSERT, UPDATE, DELETE ON');
    await admin.query(`GRANT SELECT, INSERT, UPDATE, DELETE ON charges, idempotency_keys TO ${url.username};
                         GRANT USAGE ON charges_id_seq TO ${url.username}`);
    const t = await oneApp(restricted);
    await addExpired(t, 1);
    expect([(await t.post('/run')).status, await t.idempotency.prune()]).toEqual([201, 1]);
    await admin.undoLastMigration();
    await admin.destroy();
    await expect(t.records()).rejects.toThrow('does not exist');
  });

  test('from the exported SQL is the one that the module creates, with lz4 where there is any', async () => {
    const [own, database, schema] = [await oneApp(), await createDatabase(), `it's "$$"`];
    const script = idempotencyTablesSql({ schema });
    await queryOnce(database.directUrl, `CREATE SCHEMA "it's ""$$"""; ${script}${script}`);
    const shapeIn = (url) =>
      queryOnce(
        url,
        `SELECT relname, attname, atttypid, attnotnull, to_jsonb(a)->>'attcompression' AS method
          FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid WHERE relname LIKE 'idempotency%' ORDER BY 1, 2`,
      );
    const shape = await shapeIn(database.directUrl);
    expect(shape).toEqual(await shapeIn(own.database.directUrl));
    const hasLz4 = await own.count(
      `pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)`,
    );
    expect(shape.find(({ attname }) => attname === 'body').method === 'l').toBe(hasLz4 === 1);

    const t = await oneApp({ database, typeorm: { schema, entities: [Charge] } });
    t.script.handler = () => 'x'.repeat(100_000);
    const [first, retry] = [await t.post('/run', { key: 'k' }), await t.post('/run', { key: 'k' })];
    expect([retry.replayed, retry.text]).toEqual([true, first.text]);
  });

  test('gives back any bytes, at the sizes where they travel in another way', async () => {
    const t = await oneApp();
    const sizes = [24, 48, 64, 96, 1024].flatMap((kB) => [-1, 0, 1].map((n) => kB * 1024 + n));
    for (const size of [0, 1, ...sizes]) {
      const [key, bytes] = [newKey(), randomBytes(size)];
      t.script.handler = ({ response }) => void response.end(bytes);
      const [first, retry] = [await t.post('/res', { key }), await t.post('/res', { key })];
      const { answer } = (await t.idempotency.find({ clientId: 'alice', key })).record;
      const isWhole = [first.bytes, retry.bytes, answer.body].map((each) => bytes.equals(each));
      expect([size, retry.replayed, isWhole]).toEqual([size, true, [true, true, true]]);
    }
  });

  test('of the same name and another shape stops start-up', async () => {
    const database = await createDatabase();
    await queryOnce(database.directUrl, 'CREATE TABLE idempotency_keys (key text PRIMARY KEY)');
    await expect(oneApp({ database })).rejects.toThrow('Rename it');
  });
});

describe('pruning', () => {
  test('two instances prune many batches while expired keys are reused: their new records survive', async () => {
    const [one, held] = [await oneApp(), gate()];
    const two = await oneApp({ database: one.database });
    const rows = IS_LONG ? 100_000 : 20_000;
    await addExpired(one, rows);
    one.script.handler = ({ body }) => (body ? held.pass() : undefined);
    // One is claimed before its row is pruned and commits after; the others race with the batches.
    const slow = one.post('/run', { key: 'old-1', body: {} });
    await held.reached;
    const pruning = Promise.all([one.idempotency.prune(), two.idempotency.prune()]);
    const keys = Array.from({ length: 20 }, (_, i) => `old-${((i + 1) * rows) / 20}`);
    for (const key of keys) expect((await one.post('/run', { key })).status).toBe(201);
    await pruning;
    held.open();
    expect((await slow).status).toBe(201);
    expect(
      (await one.sql('SELECT key FROM idempotency_keys')).map((row) => row.key).sort(),
    ).toEqual(['old-1', ...keys].sort());
  }, 120_000);

  test('deletes in bounded batches, and not while another instance does', async () => {
    const t = await oneApp();
    await addExpired(t, 2500);
    await t.sql(`CREATE TABLE batches (size int);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO batches SELECT count(*) FROM gone; RETURN NULL; END';
        CREATE TRIGGER note AFTER DELETE ON idempotency_keys REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()`);
    await t.dataSource.transaction(async (manager) => {
      await manager.query('SELECT pg_advisory_xact_lock($1)', [PRUNE_LOCK]);
      expect(await t.idempotency.prune()).toBe(0);
    });
    expect(await t.idempotency.prune()).toBe(2500);
    expect((await t.sql('SELECT size FROM batches')).map((row) => row.size)).toEqual([
      0, 1000, 1000, 500,
    ]);
  });

  test('does not wait for a row that is locked', async () => {
    const t = await oneApp();
    await addExpired(t, 3);
    await t.dataSource.transaction(async (manager) => {
      await manager.query(`SELECT FROM idempotency_keys WHERE key = 'old-1' FOR UPDATE`);
      expect(await t.idempotency.prune()).toBe(2);
    });
  });

  test('runs on its schedule, keeps live keys, and stops on shutdown', async () => {
    const observer = await oneApp({ options: { prune: false } });
    await observer.post('/run', { key: newKey() });
    await addExpired(observer, 20_000);
    // Slow batches leave seconds in which to shut down.
    await observer.sql(`
        CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
        CREATE TRIGGER pause AFTER DELETE ON idempotency_keys EXECUTE FUNCTION pause()`);
    const t = await oneApp({ database: observer.database, options: { prune: '* * * * * *' } });
    await until(async () => (await observer.records()) < 20_000);
    logs.length = 0;
    await t.close();
    const left = await observer.records();
    await sleep(1200);
    expect([left > 1, await observer.records()]).toEqual([true, left]);
    expect(logs).toEqual([`Pruned ${20_001 - left} expired keys Idempotency`]);
  });

  test("leaves the app's own schedule alone", async () => {
    const seconds = [];
    @Module({ imports: [ScheduleModule.forRoot()] })
    class Jobs {
      @Cron('* * * * * *') tick() {
        seconds.push(Math.floor(Date.now() / 1000));
      }
    }
    const t = await oneApp({ imports: [Jobs] });
    await until(() => seconds.length >= 2);
    expect([new Set(seconds).size, t.app.get(SchedulerRegistry).getCronJobs().size]).toEqual([
      seconds.length,
      1,
    ]);
  });
});
