import { BadRequestException } from '@nestjs/common';
import { logs } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

const t = useApp({ route: { required: false, storeIf: ({ status }) => status < 500 } });
afterEach(closeApps);
const fail = () => Promise.reject(new Error('on purpose'));
const refuse = () => Promise.reject(new BadRequestException());
const save = (amount = 1) => t.dataSource.manager.save(Charge, { amount });

describe('deriveKey', () => {
  test('depends on client, key and name, and not on the body or the try', async () => {
    const [derived, key] = [[], newKey()];
    t.script.handler = ({ idempotency, body }) => (
      derived.push(idempotency.deriveKey(body.name)),
      fail()
    );
    await t.post('/run', { key, body: { name: 'a' } });
    await t.post('/run', { key, body: { name: 'a', amount: 2 } });
    await t.post('/run', { key, body: { name: 'b' } });
    await t.post('/run', { key, body: { name: 'a' }, client: 'bob' });
    await t.post('/run', { body: { name: 'a' } });
    expect(derived.map((one) => derived.indexOf(one))).toEqual([0, 0, 2, 3, 4]);
  });

  test('throws where there is no key', async () => {
    expect(() => t.idempotency.deriveKey('a')).toThrow('needs a key');
    t.script.handler = ({ idempotency }) => idempotency.deriveKey('a');
    expect((await t.post('/run', { key: null })).status).toBe(500);
  });
});

describe('afterCommit', () => {
  test('runs once, when the commit can be seen, and its failure reaches only the log', async () => {
    const [seen, key] = [[], newKey()];
    t.script.handler = ({ idempotency }) => {
      idempotency.afterCommit(fail);
      idempotency.afterCommit(async () => seen.push(await t.charges()));
      return save().then(() => sleep(30));
    };
    expect([
      (await t.post('/run', { key })).status,
      (await t.post('/run', { key })).status,
    ]).toEqual([201, 201]);
    await until(() => seen.length);
    expect([seen, logs.join()]).toEqual([
      [1],
      expect.stringContaining('afterCommit callback failed'),
    ]);
  });

  test('never runs for a request or an inner transaction that was rolled back', async () => {
    const ran = [];
    t.script.handler = async ({ idempotency, dataSource, run }) => {
      const note = (name) => idempotency.afterCommit(() => ran.push(`${name} ${run}`));
      await dataSource.transaction(() => (note('undone'), fail())).catch(() => {});
      await dataSource.transaction(async () => note('kept'));
      if (run === 1) await refuse();
    };
    await t.post('/run');
    await t.post('/run');
    expect(ran).toEqual(['kept 2']);
  });
});

describe('outsideTransaction', () => {
  test('survives the rollback, even when the throw comes from within', async () => {
    t.script.handler = async ({ idempotency }) => {
      await save(1);
      await idempotency.outsideTransaction(() => save(2));
      await idempotency.outsideTransaction(() => save(3).then(refuse));
    };
    expect((await t.post('/run')).status).toBe(400);
    expect(await t.sql('SELECT amount FROM charges ORDER BY 1')).toEqual([
      { amount: 2 },
      { amount: 3 },
    ]);
  });

  test('gives up on a lock that its own request holds', async () => {
    await save();
    t.script.handler = async ({ idempotency, dataSource }) => {
      const update = () => dataSource.query('UPDATE charges SET amount = 2');
      await update();
      await idempotency.outsideTransaction(update);
    };
    expect((await t.post('/run')).status).toBe(503);
    expect([logs.join(), await t.openTransactions()]).toEqual([
      expect.stringContaining('its own request may hold'),
      0,
    ]);
  });

  test('finds a connection when keyed requests have taken all that they may', async () => {
    const own = await oneApp({ typeorm: { poolSize: 2 } });
    own.script.handler = ({ idempotency, charges }) =>
      idempotency.outsideTransaction(() => charges.save({}));
    await Promise.all(Array.from({ length: 10 }, () => own.post('/run')));
    expect(await own.charges()).toBe(10);
  });

  test("says so at once if its request holds a pool's only connection", async () => {
    const own = await oneApp({ typeorm: { poolSize: 1 } });
    expect((await own.post('/run')).status).toBe(201);
    own.script.handler = ({ idempotency, charges }) =>
      charges.insert({}).then(() => idempotency.outsideTransaction(() => 1));
    expect([(await own.post('/run')).status, logs.join()]).toEqual([
      500,
      expect.stringContaining('poolSize'),
    ]);
  });
});

describe('run', () => {
  const request = (more) => ({
    clientId: 'importer',
    key: newKey(),
    payload: { a: 1, b: 2 },
    ...more,
  });

  test('runs once for concurrent calls, which all get the same result', async () => {
    const one = request();
    const results = await Promise.all(
      Array.from({ length: 10 }, () =>
        t.idempotency.run(one, () => save().then(() => new Date(0))),
      ),
    );
    expect(results.map(({ result }) => result)).toEqual(Array(10).fill(new Date(0)));
    expect([results.filter(({ replayed }) => !replayed).length, await t.charges()]).toEqual([1, 1]);
  });

  test.each([[undefined], [null], [0], [false], ['']])('replays %j', async (result) => {
    const one = request();
    expect(await t.idempotency.run(one, () => result)).toEqual({ result, replayed: false });
    expect(await t.idempotency.run(one, fail)).toEqual({ result, replayed: true });
  });

  test('refuses another payload, and takes another member order', async () => {
    const one = request();
    await t.idempotency.run(one, save);
    expect((await t.idempotency.run({ ...one, payload: { b: 2, a: 1 } }, save)).replayed).toBe(
      true,
    );
    await expect(t.idempotency.run({ ...one, payload: { a: 2 } }, save)).rejects.toMatchObject({
      code: 'idempotency_key_reused',
    });
  });

  test.each([
    ['a failure', {}, fail, 'on purpose'],
    ['a result that cannot be stored', {}, () => new Response(), 'Response'],
    ['a result that is too large', { maxResponseBytes: 5 }, () => 'too large', 'maxResponseBytes'],
    ['a timeout', { timeoutMs: 200 }, () => sleep(400), 'timeoutMs'],
  ])('rolls back %s and stores nothing', async (_, limits, then, reason) => {
    const one = request();
    await expect(t.idempotency.run({ ...one, ...limits }, () => save().then(then))).rejects.toThrow(
      reason,
    );
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
    expect((await t.idempotency.run(one, save)).replayed).toBe(false);
  });

  test.each([
    [{ key: '' }, 'empty'],
    [{ key: 2 ** 53 }, 'safe integer'],
    [{ key: 'a\0' }, 'NUL'],
    [{ clientId: undefined }, 'clientId'],
    [{ clientId: '\ud800' }, 'No client identity'],
    [{ ttl: 5 }, '"ttl"'],
    [{ payload: { when: Promise.resolve() } }, 'cannot be compared'],
  ])('names what is wrong with %j', async (bad, reason) => {
    await expect(t.idempotency.run(request(bad), save)).rejects.toThrow(reason);
  });

  describe.each(['READ COMMITTED', 'SERIALIZABLE'])('inside a request at %s', (isolationLevel) => {
    const t = useApp({ route: { isolationLevel }, typeorm: { poolSize: 1 } });

    test("shares the request's fate", async () => {
      const [one, committed] = [request(), []];
      t.script.handler = async ({ idempotency, charges, run }) => {
        const work = () => (idempotency.afterCommit(() => committed.push(run)), charges.save({}));
        const { replayed } = await idempotency.run(one, work);
        return run === 1 ? refuse() : { replayed };
      };
      expect([(await t.post('/run')).status, await t.charges()]).toEqual([400, 0]);
      expect([(await t.post('/run')).json, (await t.post('/run')).json]).toEqual([
        { replayed: false },
        { replayed: true },
      ]);
      expect([await t.charges(), committed]).toEqual([1, [2]]);
    });

    test('keeps its own fate, and runs once for parallel calls', async () => {
      const one = request();
      t.script.handler = async ({ idempotency, charges }) => {
        await idempotency.run(one, () => charges.save({}).then(fail)).catch(() => {});
        const calls = [one, one, request()].map((each) =>
          idempotency.run(each, () => charges.save({})),
        );
        return (await Promise.all(calls)).map(({ replayed }) => replayed);
      };
      expect([(await t.post('/run')).json, await t.charges()]).toEqual([[false, true, false], 2]);
    });
  });

  test("inside a request, it holds its key until the request's commit", async () => {
    const [one, held] = [request(), gate()];
    t.script.handler = ({ idempotency }) => idempotency.run(one, save).then(held.pass);
    const answer = t.post('/run');
    await held.reached;
    await expect(t.idempotency.run({ ...one, waitMs: 0 }, save)).rejects.toMatchObject({
      code: 'idempotency_key_in_flight',
    });
    held.open();
    await answer;
    expect((await t.idempotency.run(one, save)).replayed).toBe(true);
  });

  test('its 409 is not stored as the answer of the request around it', async () => {
    const [one, held, key] = [request({ waitMs: 0 }), gate(), newKey()];
    const holder = t.idempotency.run(one, held.pass);
    await held.reached;
    t.script.handler = ({ idempotency }) => idempotency.run(one, save);
    expect((await t.post('/run', { key })).status).toBe(409);
    held.open();
    await holder;
    expect((await t.post('/run', { key })).json).toEqual({ replayed: true });
  });

  test('a call within itself is refused, not run twice', async () => {
    const one = request();
    await expect(t.idempotency.run(one, () => t.idempotency.run(one, save))).rejects.toThrow(
      'already running',
    );
  });
});

test('with required: false, a request without a key runs in a transaction and stores nothing', async () => {
  await t.post('/run', { key: null, client: null });
  await t.post('/run', { key: null });
  t.script.handler = () => save().then(refuse);
  await t.post('/run', { key: null });
  t.script.handler = ({ dataSource }) =>
    save().then(() => dataSource.query('COMMIT').catch(() => 'ok'));
  expect((await t.post('/run', { key: null })).status).toBe(500);
  expect([await t.charges(), await t.records()]).toEqual([2, 0]);
});
