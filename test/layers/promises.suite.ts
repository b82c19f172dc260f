import { BadRequestException, ConflictException } from '@nestjs/common';
import { Mutex } from 'async-mutex';
import { startAppProcess } from '../support/app-process.js';
import { newKey, send } from '../support/http-client.js';
import { IS_LONG } from '../support/long-form.js';
import { gate, until } from '../support/waiting.js';
import { stateOf } from './adapters.js';

export function decline() {
  throw new BadRequestException('declined');
}

/** Resolves for all its callers in one tick, once there are `count` of them. */
export function barrier(count) {
  const all = gate();
  return () => (--count === 0 && all.open(), all.pass());
}

export function promiseTests(t) {
  test("a write has the answer's transaction id, and a retry gets that answer", async () => {
    const key = newKey();
    // The first write needs no savepoint, which would have an id of its own.
    const handle = async () => (await t.db.insert('a'), t.db.find('a'));
    const [first, retry] = [await t.post(handle, { key }), await t.post(handle, { key })];
    expect([first.status, first.json.reference]).toEqual([201, 'a']);
    expect([retry.replayed, retry.text]).toEqual([true, first.text]);
    const sameId = `SELECT c.xmin = k.xmin AS same FROM charges c, idempotency_keys k WHERE key = $1`;
    expect(await t.sql(sameId, [key])).toEqual([{ same: true }]);
  });

  test('a query that the handler returns unawaited is a part of it', async () => {
    const key = newKey();
    expect((await t.post(() => t.db.insert('a'), { key })).status).toBe(201);
    const sameId = `SELECT c.xmin = k.xmin AS same FROM charges c, idempotency_keys k WHERE key = $1`;
    expect(await t.sql(sameId, [key])).toEqual([{ same: true }]);
  });

  test('a throw undoes every write, which it does not without the decorator', async () => {
    const handle = async () => {
      await t.db.insert('a');
      await t.db.transaction((inner) => inner.insert('b'));
      decline();
    };
    expect((await t.post(handle)).status).toBe(400);
    expect(await t.references()).toEqual([]);
    await t.post(handle, { path: '/plain' });
    expect(await t.references()).toEqual(['a', 'b']);
  });

  test('a unique violation can be caught', async () => {
    const { json } = await t.post(async () => {
      await t.db.insert('a');
      const state = await t.db.insert('a').then(() => 'inserted', stateOf);
      await t.db.insert('b');
      return { state };
    });
    expect([json.state, await t.references()]).toEqual(['23505', ['a', 'b']]);
  });

  test('a retry resumes after the steps that have finished', async () => {
    const key = newKey();
    let attempts = 0;
    const handle = async () => {
      await t.idempotency.step('first', () => t.db.insert('a'));
      await t.idempotency.step('second', async () => {
        await t.db.transaction((inner) => inner.insert('b'));
        if (++attempts === 1) throw new Error('down');
      });
    };
    expect((await t.post(handle, { key })).status).toBe(500);
    expect(await t.references()).toEqual(['a']);
    expect((await t.post(handle, { key })).status).toBe(201);
    expect(await t.references()).toEqual(['a', 'b']);
  });

  test('an abandoned operation is resumed, and its decline runs the undo', async () => {
    const key = newKey();
    let attempts = 0;
    const handle = async () => {
      const undo = () => t.db.insert('undo');
      await t.idempotency.step('order', () => t.db.insert('order'), { undo });
      await t.db.insert('last');
      if (++attempts === 1) throw new Error('down');
      decline();
    };
    expect((await t.post(handle, { key, path: '/resumable' })).status).toBe(500);
    await until(() => t.idempotency.resume({ clientId: 'shop', key }).catch(() => false));
    expect(await t.references()).toEqual(['order', 'undo']);
    expect((await t.post(handle, { key, path: '/resumable' })).status).toBe(400);
    expect(attempts).toBe(2);
  });

  test('outsideTransaction() survives a throw', async () => {
    await t.post(async () => {
      await t.db.insert('undone');
      await t.idempotency.outsideTransaction(() => t.db.insert('kept'));
      decline();
    });
    expect(await t.references()).toEqual(['kept']);
  });

  // It takes two seconds, and only Prisma hides the cause.
  if (t.name === 'Prisma' || IS_LONG)
    test('outsideTransaction() gives up with a 503 on a lock of its own request', async () => {
      const { status } = await t.post(async () => {
        await t.db.insert('a');
        await t.idempotency.outsideTransaction(() => t.db.insert('a'));
      });
      expect(status).toBe(503);
    });

  test("afterCommit() writes on the pool, even after a step's commit", async () => {
    await t.post(async () => {
      await t.idempotency.step('s', () => t.idempotency.afterCommit(() => t.db.insert('after')));
      t.idempotency.afterCommit(() => t.db.insert('never'));
      await until(async () => (await t.references()).length > 0, 5_000);
      decline();
    });
    expect(await t.references()).toEqual(['after']);
  });

  test.each(['40001', '40P01', '57014'])(
    'the passing fault %s is a 503, not stored',
    async (code) => {
      const key = newKey();
      const raise = `DO 'BEGIN RAISE USING ERRCODE = ''${code}''; END'`;
      const failed = await t.post(
        async () => {
          await t.db.insert('a');
          // The statement that follows hides the fault, so only the layer's error can show it.
          await t.db.transaction((inner) => inner.sql(raise)).finally(() => t.db.find('a'));
        },
        { key },
      );
      expect([failed.status, await t.references()]).toEqual([503, []]);
      expect((await t.post(() => ({}), { key })).status).toBe(201);
    },
  );

  test('a connection that is ended under the handler is a 503', async () => {
    const { status } = await t.post(async () => {
      await t.db.insert('a');
      const [{ pid }] = await t.db.sql('SELECT pg_backend_pid() AS pid');
      await t.sql('SELECT pg_terminate_backend($1)', [pid]);
      await until(
        async () => !(await t.sql('SELECT FROM pg_stat_activity WHERE pid = $1', [pid])).length,
      );
      await t.db.transaction((inner) => inner.insert('b'));
    });
    expect([status, await t.references()]).toEqual([503, []]);
  });

  test.each([
    ['lock()', (work) => t.idempotency.lock('wallet').then(work)],
    [
      'a mutex',
      (
        (mutex) => (work) =>
          mutex.runExclusive(work)
      )(new Mutex()),
    ],
  ])('%s lets only as many spend as the balance allows', async (_, exclusively) => {
    await t.sql(`INSERT INTO charges (reference, amount) VALUES ('wallet', 103)`);
    const together = barrier(8);
    const handle = async () => {
      await together();
      await exclusively(async () => {
        if ((await t.db.find('wallet')).amount <= 100) throw new ConflictException();
        await t.db.add('wallet', -1);
      });
    };
    const answers = await Promise.all(Array.from({ length: 8 }, () => t.post(handle)));
    expect(answers.filter(({ status }) => status === 201)).toHaveLength(3);
    expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 100 }]);
  });

  test('fifty requests that one promise releases each keep to their own transaction', async () => {
    const together = barrier(50);
    const handle = async ({ n }) => {
      await together();
      const before = await t.db.find(`r${n}`);
      await (n % 2 ? t.db.batch([`r${n}`]) : t.db.insert(`r${n}`));
      const [own, undone] = await Promise.all([t.db.find(`r${n}`), t.db.find('r3')]);
      const seen = { before: !!before, own: !!own, undone: !!undone && n !== 3 };
      if (n % 3 === 0 && n % 5) throw new BadRequestException(seen);
      return seen;
    };
    const numbers = Array.from({ length: 50 }, (_, n) => n);
    const answers = await Promise.all(
      numbers.map((n) => t.post(handle, { path: n % 5 ? '/run' : '/plain', body: { n } })),
    );
    const kept = numbers.filter((n) => n % 3 || n % 5 === 0);
    expect(answers.map(({ status, json }) => [status, json])).toEqual(
      numbers.map((n) => [
        kept.includes(n) ? 201 : 400,
        { before: false, own: true, undone: false },
      ]),
    );
    expect((await t.references()).sort()).toEqual(kept.map((n) => `r${n}`).sort());
  });

  test("requests that read in the same tick see their own writes and nobody else's", async () => {
    const numbers = [0, 1, 2, 3, 4, 5];
    const [written, read] = [barrier(6), barrier(6)];
    const handle = async ({ n }) => {
      if (n > 0) await t.db.insert(`r${n}`);
      // By a timer, as the library would otherwise take the last write for a mutex's hand-over.
      await new Promise((resolve) => setImmediate(resolve)).then(written);
      const rows = await Promise.all(numbers.map((each) => t.db.find(`r${each}`)));
      await new Promise((resolve) => setImmediate(resolve)).then(read);
      return rows.flatMap((row) => row?.reference ?? []);
    };
    const answers = await Promise.all(
      numbers.map((n) => t.post(handle, { path: n ? '/run' : '/plain', body: { n } })),
    );
    expect(answers.map(({ json }) => json)).toEqual(numbers.map((n) => (n ? [`r${n}`] : [])));
  });

  test('kill -9 keeps the finished step and loses the rest, and another process goes on', async () => {
    const key = newKey();
    const env = { LAYER: t.name, DATABASE_URL: t.database.url };
    const { url, server } = await startAppProcess(['build/test/layers/app.process.js'], env);
    try {
      send(`${url}/run`, { key, headers: { host: 'shop' } }).catch(() => {});
      await until(async () => (await t.references()).includes('stalled'));
    } finally {
      await server.abort();
    }
    expect(await t.references()).toEqual(['paid', 'stalled']);
    const { status } = await t.post(
      async () => {
        await t.idempotency.step('pay', async () => void (await t.db.insert('paid twice')));
        await t.db.insert('booked');
      },
      { key, headers: { host: 'shop' } },
    );
    expect([status, await t.references()]).toEqual([201, ['booked', 'paid', 'stalled']]);
  });
}
