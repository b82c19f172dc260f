import { AsyncLocalStorage } from 'node:async_hooks';
import { Injectable, Scope } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { IndexIdempotencySteps1798848000000, Resumable } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { logs } from '../support/app.js';
import { IS_LONG } from '../support/long-form.js';
import { gate, until } from '../support/waiting.js';
import { addressOf, closeShops, declined, oneShop, PAID, UNDONE } from './shop.js';

const eager = { resumeAfterMs: 20 };
const down = () => Promise.reject(new Error('The processor is down'));
const resumes = (shop) => shop.outcomes.filter(({ source }) => source === 'resume');

/** Copies the operation "k", as if that many more clients had left. */
async function multiply(shop, copies) {
  for (const table of ['idempotency_keys', 'idempotency_steps']) {
    await shop.sql(`INSERT INTO ${table} SELECT copy.* FROM ${table} AS one, generate_series(1, ${copies}) AS n,
      jsonb_populate_record(one, jsonb_build_object('key', 'k' || n, 'client_id', 'client ' || n % 2)) AS copy
      WHERE one.key = 'k'`);
  }
}

afterEach(closeShops);

test.each([
  ['Postgres', undefined],
  ['MemoryStore', () => new MemoryStore()],
])('on %s, it ends what nobody comes back for, and backs off from failures', async (_, store) => {
  const [shop, tries] = [await oneShop({ store, options: eager }), []];
  shop.at = (part, { id }) => {
    if (part === 'charge' && id === 'stuck') return (tries.push(Date.now()), down());
    if (part === 'charge' && !resumes(shop).length) return down();
  };
  await shop.order('stuck');
  await Promise.all([shop.order('paid'), shop.order('declined', 402)]);
  await until(
    async () => (await shop.idempotency.unfinished()).length === 1 && tries.length >= 7,
    30_000,
  );
  // Each pause is at least half the operation's age at the try before it.
  const ages = tries.map((time) => time - tries[0]);
  expect(ages[6]).toBeGreaterThan(ages[3] * 1.5 ** 2);
  expect([(await shop.order('paid')).status, (await shop.order('declined', 402)).status]).toEqual([
    201, 402,
  ]);
  if (!store)
    expect([await shop.rows('paid'), await shop.rows('declined')]).toEqual([PAID, UNDONE]);
  expect(resumes(shop)).toContainEqual(
    expect.objectContaining({ key: 'stuck', type: 'failed', stored: false }),
  );
  expect(logs.join()).toMatch(/Resuming .*stuck.* failed: "The processor is down"/);
});

test('it waits for resumeAfterMs, skips a method that it lacks, and gives up at the expiry', async () => {
  const first = await oneShop();
  const { database } = first;
  for (const key of ['expired', 'idle', 'recent']) await first.abandon(key);
  await first.sql(`UPDATE idempotency_steps SET started_at = started_at - interval '1h',
        finished_at = finished_at - interval '1h', expires_at = expires_at - interval '1h'
      WHERE key <> 'recent' OR position < 2;
      UPDATE idempotency_steps SET expires_at = now() WHERE key = 'expired' AND position = 0`);
  const renamed = await oneShop({ database, name: 'other', options: eager });
  await expect(renamed.idempotency.resume(addressOf('idle'))).rejects.toThrow(
    'no @Resumable("checkout")',
  );

  const shop = await oneShop({ database });
  const store = await shop.idempotency.engine.store();
  const query = { names: ['checkout'], idleMs: 60_000, limit: 5 };
  expect((await store.takeDue(query)).map(({ key }) => key).sort()).toEqual(['expired', 'idle']);
  expect((await store.takeDue({ ...query, idleMs: 0 })).map(({ key }) => key)).toEqual(['recent']);
  expect(await shop.sql(`SELECT key FROM idempotency_steps WHERE expires_at = 'infinity'`)).toEqual(
    [{ key: 'expired' }],
  );
  expect([resumes(first), resumes(renamed)]).toEqual([[], []]);
  // A retry needs only the same steps.
  expect((await renamed.order('idle')).status).toBe(201);
});

test('shutdown waits for the operation under way, and starts no other', async () => {
  const [first, held] = [await oneShop(), gate()];
  for (const key of ['a', 'b']) await first.abandon(key);
  const shop = await oneShop({
    database: first.database,
    options: { resumeAfterMs: 200, maxInFlight: 2 },
  });
  shop.at = held.pass;
  await held.reached;
  const closing = shop.close();
  await until(() => shop.idempotency.engine.stopping.aborted);
  held.open();
  await closing;
  expect([await first.rows('a'), await first.state('b')]).toEqual([PAID, 'unfinished']);
});

test('a backlog whose processor is down neither floods it nor keeps requests out', async () => {
  const [first, size] = [await oneShop(), IS_LONG ? 10_000 : 200];
  await first.abandon('k');
  await multiply(first, size - 1);
  const shop = await oneShop({ database: first.database, options: eager });
  const [start, calls] = [Date.now(), []];
  shop.at = (part, { id }) => part === 'charge' && id === 'k' && (calls.push(id), down());
  for (let n = 0; calls.length < 10; n++) expect((await shop.order(`new ${n}`)).status).toBe(201);
  expect(calls.length).toBeLessThanOrEqual(5 + (Date.now() - start) / 200);

  shop.at = () => {};
  await until(async () => (await shop.count('idempotency_steps')) === 0, 500_000);
  expect(await shop.count(`charges WHERE reference LIKE 'k/booked/%'`)).toBe(size);
}, 600_000);

test.each(['without', 'with'])(
  'a page reads as many rows at any size, %s statistics',
  async (stats) => {
    const shop = await oneShop();
    await shop.abandon('k');
    await multiply(shop, 2_000);
    if (stats === 'with') await shop.sql('ANALYZE');
    const store = await shop.idempotency.engine.store();
    const { pool } = store.store;
    const [sendAlone, rowsRead] = [pool.sendAlone.bind(pool), []];
    const count = [
      'SELECT sum(pg_stat_get_xact_tuples_returned(oid))::text FROM pg_class WHERE relname LIKE $1',
      'idempotency%',
    ];
    pool.sendAlone = async (...statements) => {
      const replies = await sendAlone(count, ...statements, count);
      rowsRead.push(replies.at(-1).rows[0][0] - replies[0].rows[0][0]);
      return replies.slice(1, -1);
    };
    const after = {
      ...(await shop.idempotency.unfinished({ limit: 1 }))[0],
      clientId: 'client 1',
      key: 'k5',
    };
    for (const query of [
      {},
      { after },
      { clientId: 'client 1' },
      { clientId: 'client 1', after },
      { olderThanMs: 1 },
    ]) {
      expect(await shop.idempotency.unfinished({ ...query, limit: 5 })).toHaveLength(5);
    }
    expect(await shop.idempotency.unfinished({ olderThanMs: 600_000 })).toEqual([]);
    expect(await store.takeDue({ names: ['checkout'], idleMs: 1, limit: 5 })).toHaveLength(5);
    expect(rowsRead.filter((rows) => rows > 200)).toEqual([]);
    expect(Math.max(...rowsRead)).toBeGreaterThan(5);
  },
);

test('a table of 0.2.0 gets its indexes from the module, or else from a migration that the log names', async () => {
  const shop = await oneShop();
  const indexes = () => shop.count(`pg_indexes WHERE tablename = 'idempotency_steps'`);
  const [migration, runner] = [
    new IndexIdempotencySteps1798848000000(),
    shop.dataSource.createQueryRunner(),
  ];
  await migration.down(runner);
  expect(await indexes()).toBe(1);
  await oneShop({ database: shop.database });
  expect(await indexes()).toBe(4);

  await migration.down(runner);
  const url = new URL(shop.database.directUrl);
  url.username = `app_${url.pathname.slice(1)}`;
  await shop.sql(`CREATE ROLE ${url.username} LOGIN PASSWORD '${url.password}';
      GRANT ALL ON charges, charges_id_seq, idempotency_keys, idempotency_steps TO ${url.username}`);
  const limited = await oneShop({ database: shop.database, typeorm: { url: url.href } });
  expect(logs.join()).toContain(`Add ${migration.name} to your migrations`);
  await limited.abandon('k');
  expect(await limited.idempotency.resume((await limited.idempotency.unfinished())[0])).toBe(true);
  await migration.up(runner).finally(() => runner.release());
  expect(await indexes()).toBe(4);
});

test("undos, settle() and a resumed method keep the request's settings, and undos its async context", async () => {
  const [tenant, seen] = [new AsyncLocalStorage(), []];
  const intercept = (_, next) => tenant.run('acme', () => next.handle());
  const shop = await oneShop({
    providers: [{ provide: APP_INTERCEPTOR, useValue: { intercept } }],
  });
  const { dataSource } = shop;
  shop.route = (order, checkout) =>
    dataSource
      .query(`SELECT set_config('app.tenant', $1, true)`, [order.id])
      .then(() => checkout(order));
  for (const key of ['resumed', 'settled']) await shop.abandon(key, 'charge', 402);
  shop.at = async (part, { id }) => {
    const [{ value }] = await dataSource.query(
      `SELECT current_setting('app.tenant', true) AS value`,
    );
    if (part === 'charge' || part === 'undo order') seen.push([value === id, tenant.getStore()]);
  };
  await shop.idempotency.resume(addressOf('resumed'));
  await shop.idempotency.settle(addressOf('settled'), () =>
    shop.write('charge', { id: 'settled' }).then(() => ({ status: 410 })),
  );
  await shop.order('direct', 402);
  expect(seen).toEqual([
    [true, undefined],
    [true, undefined],
    [true, undefined],
    [true, 'acme'],
    [true, 'acme'],
  ]);
});

test("a method's call is stored by the commit that starts its first step", async () => {
  const shop = await oneShop();
  await shop.abandon('k', 'order');
  const commits =
    'SELECT xmin::text FROM idempotency_steps UNION ALL SELECT xmin::text FROM idempotency_keys';
  const rows = await shop.sql(commits);
  expect(rows).toEqual(Array(3).fill(rows[0]));
});

test('a client is never told of a decline that storeIf refuses, only to be charged later', async () => {
  const filter = {
    catch: (error, host) =>
      host
        .switchToHttp()
        .getResponse()
        .status(error.status ?? 422)
        .json({}),
  };
  const shop = await oneShop({
    route: { storeIf: () => false },
    setUp: (app) => app.useGlobalFilters(filter),
  });
  shop.at = (part, { id }) =>
    part === 'stock' && (id === 'final' ? Promise.reject(declined()) : down());
  expect([(await shop.order('final')).status, (await shop.order('mapped')).status]).toEqual([
    402, 503,
  ]);
  shop.at = () => {};
  for (const key of ['final', 'mapped']) await shop.idempotency.resume(addressOf(key));
  expect([(await shop.order('final')).status, (await shop.order('mapped')).status]).toEqual([
    402, 201,
  ]);
  expect([await shop.rows('final'), await shop.rows('mapped')]).toEqual([
    ['order', 'undo order'],
    PAID,
  ]);
  shop.method = () => shop.idempotency.step('charge', () => 'declined');
  shop.route = (order, checkout) => checkout(order).then(() => Promise.reject(declined()));
  expect((await shop.order('a value')).status).toBe(402);
});

test('under encryption, nothing of the arguments, the result or the failure is stored in the clear', async () => {
  const shop = await oneShop({
    options: { encryption: { keys: [Buffer.alloc(32).toString('base64')] } },
  });
  const stored = async () =>
    (
      await shop.sql(
        'SELECT result AS bytes FROM idempotency_steps UNION ALL SELECT body FROM idempotency_keys',
      )
    )
      .map(({ bytes }) => bytes?.toString())
      .join();
  await shop.abandon('secret 1', 'undo order', 402);
  await shop.abandon('secret 2');
  await shop.idempotency.resume(addressOf('secret 2'));
  expect(await stored()).toContain('N\x01');
  expect(await stored()).not.toMatch(/secret|declined/);
});

describe('at start-up', () => {
  const providerOf = (name, scope?) => {
    @Injectable({ scope })
    class Refunds {
      @Resumable(name) async refund() {}
    }
    return Refunds;
  };
  const Inner = providerOf('refund', Scope.REQUEST);

  test.each([
    [
      'a name used twice',
      { providers: [providerOf('checkout')] },
      /both Checkout.checkout and Refunds.refund/,
    ],
    ['a request-scoped provider', { providers: [Inner] }, /Refunds.refund needs a singleton/],
    [
      'a bad resumeAfterMs',
      { options: { resumeAfterMs: true } },
      /"resumeAfterMs" must be an integer/,
    ],
  ])('%s is refused', (_, config, words) => expect(oneShop(config)).rejects.toThrow(words));

  test('a method of no provider is refused before any step, and one without a name at once', async () => {
    const shop = await oneShop();
    shop.route = () => new Inner().refund();
    expect((await shop.order('k')).json.code).toBe('idempotency_misuse');
    expect(() => providerOf('')).toThrow('needs a name');
  });
});
