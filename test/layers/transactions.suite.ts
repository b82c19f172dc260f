import { logs } from '../support/app.js';
import { gate, until } from '../support/waiting.js';
import { ADAPTERS, stateOf } from './adapters.js';
import { decline } from './promises.suite.js';

const ignore = () => {};

export function transactionTests(t) {
  const hasCallbacks = t.name !== 'pg';
  const hasNestedCallbacks = hasCallbacks && t.name !== 'Kysely';

  /** Runs `handle` without the decorator and with it, and expects the same of both. */
  async function bothWays(handle, references, json = {}) {
    for (const path of ['/plain', '/run']) {
      await t.reset();
      const answer = await t.post(async () => (await handle()) ?? {}, { path });
      expect([path, answer.json, await t.references()]).toEqual([path, json, references]);
    }
  }

  test.each(['transaction', 'handMade'])('%s() nests, and each level rolls back alone', (begin) =>
    bothWays(async () => {
      await t.db[begin](async (outer) => {
        await outer.insert('a');
        await outer
          .transaction(async (inner) => (await inner.insert('b'), decline()))
          .catch(ignore);
        await outer.transaction((inner) => inner.insert('a')).catch(ignore);
        await outer.transaction(async (inner) => void (await inner.insert('c')));
      });
      await t.db[begin](async (outer) => {
        await outer.transaction(async (inner) => void (await inner.insert('d')));
        decline();
      }).catch(ignore);
    }, ['a', 'c']),
  );

  test.each([false, true])(
    'a swallowed SQL error aborts its transaction (after a nested one: %s)',
    (nests) =>
      bothWays(async () => {
        const work = async (inner) => {
          await (nests ? inner.transaction((nested) => nested.insert('a')) : inner.insert('a'));
          await inner.insert('a').then(ignore, ignore);
        };
        await t.db.transaction(work).catch(ignore);
        await t.db.insert('b');
      }, ['b']),
  );

  test('a batch is all or nothing', () =>
    bothWays(
      async () => {
        await t.db.batch(['a', 'b']);
        return { state: await t.db.batch(['c', 'a']).catch(stateOf) };
      },
      ['a', 'b'],
      { state: '23505' },
    ));

  const addUnderLock = (n) =>
    t.db.transaction(async (inner) => {
      const [{ amount }] = await inner.sql('SELECT amount FROM charges FOR UPDATE');
      await inner.sql('UPDATE charges SET amount = $1', [amount + 1]);
      if (n % 2) decline();
    });

  if (hasCallbacks) {
    test('parallel ones take turns', () =>
      bothWays(
        async () => {
          await t.db.insert('a', 0);
          await Promise.allSettled([0, 1, 2, 3, 4].map(addUnderLock));
          return { amount: (await t.db.find('a')).amount };
        },
        ['a'],
        { amount: 3 },
      ));

    test('the outer client shares the fate of the callback that uses it', async () => {
      await t.post(async () => {
        await t.db.transaction(async () => (await t.db.insert('a'), decline())).catch(ignore);
        await t.db.insert('b');
      });
      expect(await t.references()).toEqual(['b']);
    });

    test('afterCommit() is dropped with the transaction that has asked for it', async () => {
      const called = [];
      const ask = (name) => t.idempotency.afterCommit(() => called.push(name));
      await t.post(async () => {
        await t.db.transaction(async () => (ask('undone'), decline())).catch(ignore);
        await t.db.transaction(async (outer) => {
          if (hasNestedCallbacks)
            await outer.transaction(async () => (ask('nested'), decline())).catch(ignore);
          ask('kept');
        });
      });
      await until(() => called.length);
      expect(called).toEqual(['kept']);
    });
  } else {
    test('parallel ones fail the request, and say why', async () => {
      const { status } = await t.post(async () => {
        await t.db.insert('a', 0);
        await Promise.allSettled([0, 2].map(addUnderLock));
      });
      expect([status, await t.references()]).toEqual([500, []]);
      expect(logs.join()).toMatch(/Inner transactions overlapped/);
    });
  }

  test("one may ask for the request's isolation level or less, and not for more", async () => {
    const show = `SELECT current_setting('transaction_isolation') AS level`;
    const at = (level) => async () => {
      await t.db.insert(level);
      return t.db.transaction((inner) => inner.sql(show), level);
    };
    for (const level of ['SERIALIZABLE', 'READ COMMITTED']) {
      const { json } = await t.post(at(level), { path: '/serializable' });
      expect(json).toEqual([{ level: 'serializable' }]);
    }
    await t.reset();
    const refused = await t.post(() =>
      at('SERIALIZABLE')().catch((error) => `${error.cause ?? error}`),
    );
    expect(refused.text).toContain("Set @Idempotent({ isolationLevel: 'SERIALIZABLE' })");
  });

  test('a cursor sees the uncommitted rows, and does not block other statements', () =>
    bothWays(
      async () => {
        const seen = [];
        await t.db.transaction(async (inner) => {
          for (const reference of 'abcde') await inner.insert(reference);
          for await (const { reference } of inner.stream()) {
            seen.push(reference);
            await t.db.sql('SELECT 1 AS one');
          }
        });
        return seen;
      },
      [...'abcde'],
      [...'abcde'],
    ));

  if (t.name === 'Kysely') {
    test('a transaction on connection() has its own writes and callbacks', async () => {
      const called = [];
      const write = (reference) => async () => {
        await t.db.insert(reference);
        t.idempotency.afterCommit(() => called.push(reference));
        if (reference === 'undone') decline();
      };
      await t.post(() =>
        t.client.connection().execute(async (connection) => {
          await connection.transaction().execute(write('undone')).catch(ignore);
          await connection.transaction().execute(write('kept'));
        }),
      );
      await until(() => called.length);
      expect([called, await t.references()]).toEqual([['kept'], ['kept']]);
    });
  }

  /** Runs `work` in another database's transaction, with a client of ours that it drives by hand. */
  async function insideAnotherDatabase(work) {
    const other = await ADAPTERS[t.name](t.database.directUrl, 1);
    const byHand = async () => {
      const client = t.pool ? await t.pool.connect() : t.options.dataSource.createQueryRunner();
      await work({
        begin: () => client.startTransaction?.() ?? client.query('BEGIN'),
        insert: (reference) =>
          client.query('INSERT INTO charges (reference, amount) VALUES ($1, 1)', [reference]),
        commit: () => client.commitTransaction?.() ?? client.query('COMMIT'),
        rollBack: () => client.rollbackTransaction?.() ?? client.query('ROLLBACK'),
      });
      await client.release();
    };
    const { status } = await t.post(() => other.db.transaction(byHand));
    await other.close();
    return status;
  }

  test('a client rolls back by hand inside the transaction of another database', async () => {
    const status = await insideAnotherDatabase(async ({ begin, insert, commit, rollBack }) => {
      for (const [reference, isKept] of Object.entries({ a: true, b: false, c: true })) {
        await begin();
        await insert(reference);
        await (isKept ? commit() : rollBack());
      }
    });
    expect([status, await t.references()]).toEqual([201, ['a', 'c']]);
  });

  test("in another database's transaction, a hand-made rollback loses no other write", async () => {
    const status = await insideAnotherDatabase(async ({ begin, insert, rollBack }) => {
      await begin();
      await insert('undone');
      await t.db.sql("INSERT INTO charges (reference, amount) VALUES ('audit', 1)");
      await rollBack();
    });
    expect([status, await t.references()]).toEqual([500, []]);
  });

  test('what a failed handler has left behind is rolled back, and is not rejected', async () => {
    const answered = gate();
    let late;
    await t.post(() => {
      late = answered.pass().then(async () => {
        await t.db.transaction((inner) => inner.insert('a'));
        await t.db.insert('b');
      });
      decline();
    });
    answered.open();
    await late;
    expect(await t.references()).toEqual([]);
  });

  test('what a handler starts after its commit runs on the pool', async () => {
    const answered = gate();
    let late;
    await t.post(() => {
      late = answered.pass().then(() => t.db.transaction((inner) => inner.insert('a')));
    });
    answered.open();
    await late;
    expect(await t.references()).toEqual(['a']);
  });
}
