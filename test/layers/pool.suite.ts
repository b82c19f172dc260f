import { AsyncResource } from 'node:async_hooks';
import pg from 'pg';
import Cursor from 'pg-cursor';
import { logs } from '../support/app.js';
import { gate, until } from '../support/waiting.js';
import { decline } from './promises.suite.js';

const INSERT = 'INSERT INTO charges (reference, amount) VALUES ($1, 1)';

export function poolTests(t) {
  /** Every form of `query()` and `connect()`. Each callback issues the next statement. */
  async function everyForm() {
    const { pool } = t;
    // A pooler's next server may know the name already.
    const name = process.env.TEST_PGBOUNCER ? undefined : 'named';
    await pool.query({ name, text: INSERT, values: ['a'] });
    await new Promise((resolve) =>
      pool.query(INSERT, ['b'], () =>
        pool.connect((_, client, release) => {
          const callback = () =>
            client.query('SELECT 1 / 0', (error) => (release(), resolve(error)));
          client.query({ text: INSERT, values: ['c'], callback });
        }),
      ),
    );
    const client = await pool.connect();
    const text = `SELECT reference FROM charges WHERE reference < ${client.escapeLiteral('d')} ORDER BY 1`;
    const cursor = client.query(new Cursor(text, [], { rowMode: 'array' }));
    const rows = [await cursor.read(2), await cursor.read(2), await cursor.read(2)];
    await cursor.close();
    const commands = [];
    for (const sql of ['COMMIT', 'start transaction read only;', `${INSERT}`, 'END', 'ROLLBACK']) {
      const result = await client.query(sql, sql === INSERT ? ['x'] : []).catch((error) => error);
      commands.push(result.command ?? result.code);
    }
    client.release();
    return { rows, commands };
  }

  const EVERY_RESULT = {
    rows: [[['a'], ['b']], [['c']], []],
    commands: ['COMMIT', 'START', '25006', 'ROLLBACK', 'ROLLBACK'],
  };

  test.each(['/plain', '/run'])('every form of call works on %s', async (path) => {
    expect((await t.post(everyForm, { path })).json).toEqual(EVERY_RESULT);
    expect(await t.references()).toEqual(['a', 'b', 'c']);
  });

  test.each(['/plain', '/run'])('a query may be an object with getters on %s', async (path) => {
    const insert = (reference) =>
      new (class {
        get text() {
          return INSERT;
        }
        get values() {
          return [reference];
        }
      })();
    const insertBoth = async () => {
      for (const reference of ['a', 'b']) await t.pool.query(insert(reference));
    };
    expect((await t.post(insertBoth, { path })).status).toBe(201);
    expect(await t.references()).toEqual(['a', 'b']);
  });

  test.each(['/plain', '/run'])("a cursor's callback gets the fields on %s", async (path) => {
    const read = async () => {
      const client = await t.pool.connect();
      const cursor = client.query(new Cursor('SELECT 1 AS n'));
      const [, rows, { fields }] = await new Promise((end) => cursor.read(5, (...all) => end(all)));
      await cursor.close();
      client.release();
      return [rows, fields[0].name];
    };
    expect((await t.post(read, { path })).json).toEqual([[{ n: 1 }], 'n']);
  });

  test('every form of call is undone with the request', async () => {
    expect((await t.post(() => everyForm().then(decline))).status).toBe(400);
    expect(await t.references()).toEqual([]);
  });

  test.each(['/plain', '/run'])(
    'statements that nobody awaits keep their order on %s',
    async (path) => {
      await t.post(
        async () => {
          const client = await t.pool.connect();
          for (const [reference, end] of [
            ['a', 'ROLLBACK'],
            ['b', 'COMMIT'],
          ]) {
            void client.query('BEGIN');
            void client.query(INSERT, [reference]);
            void client.query(end);
          }
          await client.query('SELECT');
          client.release();
        },
        { path },
      );
      expect(await t.references()).toEqual(['b']);
    },
  );

  test.each(['/plain', '/run'])('release(error) rolls its transaction back on %s', async (path) => {
    const { status } = await t.post(
      async () => {
        const client = await t.pool.connect();
        await client.query('BEGIN');
        await client.query(INSERT, ['a']);
        client.release(new Error('broken'));
        expect(() => client.release()).toThrow(/already/);
        await t.db.insert('b');
      },
      { path },
    );
    expect([status, await t.references()]).toEqual([201, ['b']]);
  });

  test('a client stays in its request when a callback loses the async context', async () => {
    const elsewhere = new AsyncResource('elsewhere');
    await t.post(async () => {
      const client = await t.pool.connect();
      for (const sql of ['BEGIN', INSERT.replace('$1', `'a'`), 'COMMIT'])
        await elsewhere.runInAsyncScope(() => client.query(sql));
      client.release();
      decline();
    });
    expect(await t.references()).toEqual([]);
  });

  test('a client that outlives its request gets a real connection, and gives it back', async () => {
    let client;
    await t.post(async () => void (client = await t.pool.connect()));
    for (const [reference, end] of [
      ['a', 'ROLLBACK'],
      ['b', 'COMMIT'],
    ]) {
      await client.query('BEGIN');
      await client.query(INSERT, [reference]);
      await client.query(end);
    }
    client.release();
    expect(await t.references()).toEqual(['b']);
    await until(() => t.pool.idleCount === t.pool.totalCount);
  });

  test.each([
    [
      'a client from before the request',
      /checked out before the request/,
      (early) => early.query(INSERT, ['b']),
    ],
    ['a custom query', /custom query/, () => t.pool.query(new pg.Query(INSERT, ['b']))],
    ['a BEGIN on the pool', /raw BEGIN/, () => t.pool.query('BEGIN')],
    [
      'a COMMIT among other statements',
      /raw BEGIN/,
      async () => (await t.pool.connect()).query('SELECT; COMMIT'),
    ],
    [
      'a transaction that is never ended',
      /mid-transaction/,
      async () => {
        const client = await t.pool.connect();
        await client.query('BEGIN');
        client.release();
      },
    ],
  ])('%s fails the request, even if the error is caught', async (_, message, misuse) => {
    const early = await t.pool.connect();
    const { status } = await t.post(async () => {
      await t.db.insert('a');
      await (async () => misuse(early))().catch(() => {});
    });
    early.release();
    expect([status, await t.references()]).toEqual([500, []]);
    expect(logs.join()).toMatch(message);
  });

  test("the callbacks of other code never run in a request's transaction", async () => {
    // With no connection left, a request must open one, and its release must serve the waiter.
    const held = await Promise.all(Array.from({ length: 10 }, () => t.pool.connect()));
    held.pop().release(true);
    await until(() => t.pool.totalCount === 9);
    const [waiting, written] = [gate(), gate()];
    const answer = t.post(async () => {
      await t.db.insert('undone');
      await waiting.pass();
      held.pop().release();
      await written.pass();
      decline();
    });
    await waiting.reached;
    const inCallbacks = (reference) =>
      new Promise((resolve) =>
        t.pool.query('SELECT', () => t.pool.query(INSERT, [reference], resolve)),
      );
    const served = inCallbacks('a');
    waiting.open();
    await served;
    held.push(await t.pool.connect());
    written.open();
    await answer;
    await inCallbacks('b');
    for (const client of held) client.release();
    expect(await t.references()).toEqual(['a', 'b']);
  });

  test('an error of the pool or of a client does not end the process', async () => {
    const client = await t.pool.connect();
    expect(() => client.emit('error', new Error('lost'))).not.toThrow();
    expect(() => t.pool.emit('error', new Error('lost'))).not.toThrow();
    client.release(true);
    expect((await t.post(() => t.db.insert('a'))).status).toBe(201);
  });
}
