import { ForbiddenException } from '@nestjs/common';
import { logs } from '../support/app.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { sleep, until } from '../support/waiting.js';
import { schemaFor } from './session-state.schema.js';

const t = useApp({ typeorm: { poolSize: 3 } });
afterEach(closeApps);
let role;
// A pooler would hand a session's setting to its next client.
const direct = process.env.TEST_PGBOUNCER ? test.skip : test;

beforeAll(async () => {
  role = `${new URL(t.database.url).pathname.slice(1)}_clerk`;
  await t.sql(schemaFor(role));
});
beforeEach(() =>
  t.sql('DELETE FROM t1.notes; DELETE FROM notes; DELETE FROM pairs; DELETE FROM commits'),
);

const setting = async (db, name) =>
  (await db.query(`SELECT coalesce(current_setting($1, true), '') AS value`, [name]))[0].value;
const note = (db) => db.query(`INSERT INTO notes VALUES ('x')`);
const notes = async () => ({ t1: await t.count('t1.notes'), public: await t.count('notes') });
const messageOf = (promise) =>
  promise.then(
    () => 'no error',
    (error) => error.message,
  );

async function run(path, handler) {
  t.script.handler = async (tools) => ({ result: await handler(tools.dataSource, tools) });
  const answer = await t.post(path);
  expect(answer.status).toBe(201);
  return answer.json.result;
}

describe.each(['/plain', '/run'])('on %s', (path) => {
  test.each(
    [
      ['app.bypass', `SET LOCAL app.bypass = 'on'`],
      ['app.bypass', `/* why */ set local "App"."Bypass" to 'on'`],
      ['app.bypass', `SELECT 1; -- why\nSET LOCAL app.bypass = 'on'`],
      ['app.bypass', `SELECT pg_catalog.set_config('app.bypass', concat('a,', (')')), true)`],
      ['app.bypass', 'SELECT set_config($1::text, $2, $3)', ['app.bypass', 'on', true]],
      ['app.bypass', `DO $$ BEGIN IF true THEN SET LOCAL app.bypass = 'on'; END IF; END $$`],
      ['app.bypass', 'SELECT bypass()'],
      ['app.bypass', 'SELECT * FROM public."asAdmin" ()'],
      ['search_path', `SET LOCAL SCHEMA 't1'`],
      ['timezone', `SET LOCAL TIME ZONE 'Asia/Tokyo'`],
      ['lock_timeout', 'SET LOCAL lock_timeout = 54321'],
      ['role', 'SET LOCAL ROLE clerk'],
      ['session_authorization', 'SET LOCAL SESSION AUTHORIZATION clerk'],
    ].map(([name, sql, values]) => ({ name, sql, values })),
  )('$sql ends with its transaction', async ({ name, sql, values }) => {
    const [before, inside, after] = await run(path, async (db) => [
      await setting(db, name),
      await db.transaction(async (tx) => {
        await tx.query(sql.replace('clerk', role), values);
        return setting(tx, name);
      }),
      await setting(db, name),
    ]);
    expect(inside).not.toBe(before);
    expect(after).toBe(before);
  });

  test('a setting outlasts a nested transaction, and ends with a hand-made one', async () => {
    const seen = await run(path, async (db) => {
      const runner = db.createQueryRunner();
      await runner.startTransaction();
      await runner.manager.transaction((tx) => tx.query(`SET LOCAL app.n = '1'`));
      const inside = await setting(runner, 'app.n');
      await runner.query(`SET LOCAL app.n = '2'`);
      await runner.commitTransaction();
      await runner.release();
      return [inside, await setting(db, 'app.n')];
    });
    expect(seen).toEqual(['1', '']);
  });

  test('a setting that the later role may not make is put back too', async () => {
    const after = await run(path, async (db) => {
      await db.transaction((tx) =>
        tx.query(`SET LOCAL session_replication_role = replica; SET LOCAL ROLE ${role}`),
      );
      return setting(db, 'session_replication_role');
    });
    expect(after).toBe('origin');
  });

  test('ON COMMIT DROP drops', async () => {
    const count = (db) =>
      db.transaction(async (tx) => {
        await tx.query('CREATE TEMP TABLE IF NOT EXISTS "My batch" (n int) ON COMMIT DROP');
        await tx.query('INSERT INTO "My batch" VALUES (1)');
        return (await tx.query('SELECT * FROM "My batch"')).length;
      });
    expect(await run(path, async (db) => [await count(db), await count(db)])).toEqual([1, 1]);
  });

  test('SET CONSTRAINTS is checked at, and ends with, its transaction', async () => {
    const messages = await run(path, async (db) => {
      const attempt = (...statements) =>
        messageOf(
          db.transaction(async (tx) => {
            for (const sql of statements) await tx.query(sql);
          }),
        );
      const insert = (row) => `INSERT INTO pairs VALUES (${row})`;
      return [
        await attempt('SET CONSTRAINTS ALL DEFERRED', insert('1, NULL, 99')),
        await attempt('SET CONSTRAINTS ALL DEFERRED', insert('1, NULL, 2'), insert('2')),
        await attempt(insert('3, NULL, 4'), insert('4')),
        await attempt(insert('5, 6'), insert('6')),
      ];
    });
    const violation = expect.stringContaining('violates foreign key');
    expect(messages).toEqual([violation, 'no error', violation, 'no error']);
    expect(await t.count('pairs')).toBe(4);
  });

  test('text that looks like a setting is only text', async () => {
    const text = `; SET LOCAL %I; set_config(x, y, z) CREATE TEMP TABLE t ON COMMIT DELETE ROWS`;
    await run(path, (db) =>
      db.transaction((tx) => tx.query(`INSERT INTO notes VALUES ('${text}'), ($a$${text}$a$)`)),
    );
    expect(await t.sql('SELECT note FROM notes')).toEqual([{ note: text }, { note: text }]);
  });

  test('an audit row with synchronous_commit off does not weaken the payment', async () => {
    const usual = await run(path, async (db, { charges }) => {
      const usual = await setting(db, 'synchronous_commit');
      await db.transaction(
        async (tx) => (await tx.query('SET LOCAL synchronous_commit = off'), note(tx)),
      );
      await charges.save({});
      return usual;
    });
    expect(usual).not.toBe('off');
    expect(await t.sql('SELECT * FROM commits')).toEqual([{ durability: usual }]);
  });
});

describe('under the decorator', () => {
  test.each([
    [`SELECT set_config('app.' || 'x', 'on', true)`, 'name is computed'],
    [`SELECT set_config('app.x', 'on', 1 = 1)`, 'the setting app.x'],
    [`SET LOCAL app.x = 1; SET app.x = 2`, 'the setting app.x'],
    [`DO $$ BEGIN EXECUTE format('SET LOCAL app.%I = 1', 'x'); END $$`, 'name is computed'],
    ['CREATE TEMP TABLE batch (n int) ON COMMIT DELETE ROWS', 'with ON COMMIT DROP'],
  ])('%s is refused in an inner transaction', async (sql, hint) => {
    const message = await run('/run', (db) => messageOf(db.transaction((tx) => tx.query(sql))));
    expect(message).toContain(hint);
  });

  test('synchronous_commit off outside any inner transaction does not weaken the commit', async () => {
    await run('/run', async (db, { charges }) => {
      await db.query('SET LOCAL synchronous_commit = off');
      await charges.save({});
    });
    expect(await t.sql('SELECT * FROM commits')).toEqual([{ durability: 'on' }]);
  });

  test("an inner transaction's tenant gives way to the request's again", async () => {
    const seen = await run('/run', async (db) => {
      await db.query(`SET LOCAL app.tenant = 'mine'`);
      await db.transaction((tx) => tx.query(`SET LOCAL app.tenant = 'other'`));
      return setting(db, 'app.tenant');
    });
    expect(seen).toBe('mine');
  });

  describe.each([
    'SET LOCAL search_path = t1',
    `SELECT set_config('search_path', 't1', true)`,
    ...(process.env.TEST_PGBOUNCER ? [] : [`SELECT use_tenant('t1')`]),
  ])('a tenant chosen with %s', (choose) => {
    afterEach(async () => {
      const paths = await Promise.all([1, 2, 3].map(() => setting(t.dataSource, 'search_path')));
      expect(paths.join()).not.toContain('t1');
    });

    test('holds in outsideTransaction()', async () => {
      t.script.handler = async ({ dataSource, idempotency }) => {
        await dataSource.query(choose);
        await idempotency.outsideTransaction(() => note(dataSource));
        throw new ForbiddenException();
      };
      expect((await t.post('/run')).status).toBe(403);
      expect(await notes()).toEqual({ t1: 1, public: 0 });
    });

    test('holds in every step, and after the last', async () => {
      await run('/run', async (db, { idempotency }) => {
        await db.query(choose);
        await idempotency.step('first', () => note(db));
        await idempotency.step('second', () => note(db));
        await note(db);
      });
      expect(await notes()).toEqual({ t1: 3, public: 0 });
    });
  });

  test('a tenant holds in an outsideTransaction() that the handler does not wait for', async () => {
    t.script.handler = async ({ dataSource, idempotency }) => {
      await dataSource.query('SET LOCAL search_path = t1');
      void idempotency.outsideTransaction(() => sleep(20).then(() => note(dataSource)));
      throw new ForbiddenException();
    };
    await t.post('/run');
    await until(async () => Object.values(await notes()).includes(1));
    expect(await notes()).toEqual({ t1: 1, public: 0 });
  });

  test('a setting ends with its step, or with the run() that is undone', async () => {
    const seen = await run('/run', async (db, { idempotency }) => {
      const bypass = () => db.query('SELECT bypass()');
      await idempotency.step('first', bypass);
      const afterStep = await setting(db, 'app.bypass');
      const failing = () => bypass().then(() => Promise.reject(new Error()));
      await idempotency.run({ clientId: 'a', key: 'b' }, failing).catch(() => {});
      return [afterStep, await idempotency.outsideTransaction(() => setting(db, 'app.bypass'))];
    });
    expect(seen).toEqual(['', '']);
  });

  direct('a runner that has chosen a tenant before the request is refused', async () => {
    const runner = t.dataSource.createQueryRunner();
    await runner.query(`SELECT use_tenant('t1')`);
    t.script.handler = () => note(runner).catch(() => 'caught');
    const { status } = await t.post('/run');
    await runner.query('RESET search_path');
    await runner.release();
    expect(status).toBe(500);
    expect(logs.join()).toContain('changed its session before the request');
    expect(await notes()).toEqual({ t1: 0, public: 0 });
  });

  test('a runner that has only counted rows before the request joins it', async () => {
    const runner = t.dataSource.createQueryRunner();
    await runner.manager.count('charges');
    await run('/run', () => note(runner));
    await runner.release();
    expect(await notes()).toEqual({ t1: 0, public: 1 });
  });

  direct("a session's setting outlasts its inner transaction, unless that is undone", async () => {
    const seen = await run('/run', async (db, { idempotency }) => {
      await db.transaction((tx) => tx.query(`SET app.kept = 'yes'`));
      await messageOf(
        db.transaction((tx) => tx.query(`SET app.kept = 'no'`).then(() => tx.query('oops'))),
      );
      const read = () => setting(db, 'app.kept');
      return [await read(), await idempotency.outsideTransaction(read)];
    });
    expect(seen).toEqual(['yes', 'yes']);
  });

  direct('a tenant that the connection had already is carried like any other', async () => {
    const own = await oneApp({ typeorm: { poolSize: 2 } });
    const [stale, other] = await Promise.all(
      [1, 2].map(() => own.dataSource.driver.master.connect()),
    );
    await Promise.all([stale.query(`SET app.tenant = 'a'`), other.query(`SET app.tenant = 'b'`)]);
    // The pool hands out the connection that came back last.
    other.release();
    stale.release();
    own.script.handler = async ({ dataSource, idempotency }) => {
      await dataSource.query(`SET app.tenant = 'a'`);
      return idempotency.outsideTransaction(() => setting(dataSource, 'app.tenant'));
    };
    expect((await own.post('/run')).text).toBe('a');
  });

  test('a role and a variable hold in outsideTransaction()', async () => {
    const seen = await run('/run', async (db, { idempotency }) => {
      await db.query(`SET LOCAL ROLE ${role}; SET LOCAL app.tenant = 'it''s'`);
      return idempotency.outsideTransaction(async () => [
        await setting(db, 'role'),
        await setting(db, 'app.tenant'),
      ]);
    });
    expect(seen).toEqual([role, "it's"]);
  });

  test('outsideTransaction() refuses to run without a setting that it cannot name', async () => {
    const message = await run('/run', async (db, { idempotency }) => {
      await db.query(`SELECT set_config('search_' || 'path', 't1', true)`);
      return messageOf(idempotency.outsideTransaction(() => note(db)));
    });
    expect(message).toContain('name is computed');
    expect(await notes()).toEqual({ t1: 0, public: 0 });
  });
});
