import { fork } from 'node:child_process';
import { once } from 'node:events';
import { send } from '../support/http-client.js';
import { IS_LONG } from '../support/long-form.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { gate, sleep, until } from '../support/waiting.js';
import { failOnceAt } from './checkout.js';
import { addressOf, closeShops, declined, oneShop, orderOf, PAID, UNDONE } from './shop.js';

/** Each step and each undo commits twice. The turn backward and the answer commit once. */
const RUNS = [
  { run: 'a payment', amount: 1, commits: 7 },
  { run: 'a decline', amount: 402, commits: 12 },
  { run: 'resuming a payment', amount: 1, commits: 4 },
  { run: 'resuming a decline', amount: 402, commits: 9 },
];

const KILLS = RUNS.flatMap(({ run, amount, commits }) =>
  ['a retry', 'the resumer'].flatMap((by) =>
    Array.from({ length: commits * 2 }, (_, n) => {
      const point = `${n % 2 ? 'after' : 'before'} commit ${(n >> 1) + 1}`;
      return { run, by, amount, point, key: `${by} ends ${run} that was killed ${point}` };
    }),
  ),
);

describe('kill -9 around every commit', () => {
  const sent = [];
  let shop, child;
  afterAll(() => (child?.kill('SIGKILL'), closeShops()));
  beforeAll(async () => {
    shop = await oneShop();
    const resumed = KILLS.filter(({ run }) => run.startsWith('resuming'));
    for (const { key, amount } of resumed) await shop.abandon(key, 'stock', amount);
    const config = { database: shop.database, typeorm: { poolSize: 40 } };
    child = fork('build/test/steps/shop.process.js', [JSON.stringify(config)], { execArgv: [] });
    const [url] = await once(child, 'message');
    child.on('message', (message) => sent.push(message));
    for (const kill of KILLS) {
      if (resumed.includes(kill)) child.send(kill.key);
      else send(`${url}/orders`, orderOf(kill.key, kill.amount)).catch(() => {});
    }
    await until(() => sent.filter(({ hasStopped }) => hasStopped).length === KILLS.length, 50_000);
    child.kill('SIGKILL');
    await until(async () => (await shop.locks()) === 0);
    shop.at = (part, { id }, stepKey) => void sent.push({ key: id, part, stepKey });
  }, 90_000);

  test.each(KILLS)('$key', async ({ key, by, amount, run, point }) => {
    const rows = amount === 402 ? UNDONE : PAID;
    if (by === 'the resumer') {
      await shop.idempotency.resume(addressOf(key));
      const hasBegun = run.startsWith('resuming') || point !== 'before commit 1';
      expect(await shop.rows(key)).toEqual(hasBegun ? rows : []);
    }
    const { status, json } = await shop.order(key, amount);
    expect([status, json]).toEqual(
      amount === 402 ? [402, { reason: 'declined' }] : [201, { paid: key, year: 1970 }],
    );
    expect([
      await shop.rows(key),
      await shop.count('idempotency_steps WHERE key = $1', [key]),
    ]).toEqual([rows, 0]);
    const calls = sent.filter((call) => call.key === key && call.stepKey);
    const distinct = new Set(calls.map(({ part, stepKey }) => part + stepKey));
    expect(distinct.size).toBe(amount === 402 ? 3 : 1);
  });
});

describe('with shops of their own', () => {
  afterEach(closeShops);

  test('two resumers, a late retry and settle() end each operation once, even beside forget()', async () => {
    const a = await oneShop();
    const b = await oneShop({ database: a.database });
    const winners = new Set();
    for (let round = 0; round < (IS_LONG ? 200 : 20); round++) {
      const [id, forgets] = [`race ${round}`, round % 4 === 3];
      const address = addressOf(id);
      await a.abandon(id);
      const voiding = () => b.write('voided', { id }).then(() => ({ status: 410 }));
      const racers = [
        () => a.idempotency.resume(address),
        () => b.idempotency.resume(address),
        () => b.idempotency.settle(address, voiding).then(() => true),
        () => (forgets ? a.idempotency.forget(address) : a.order(id)),
      ];
      const [first, second, settled, last] = await Promise.all(
        racers.map((racer, n) =>
          sleep(((round + n) % 5) * 3)
            .then(racer)
            .catch(() => false),
        ),
      );
      const rows = await a.rows(id);
      const enders = [first, second, settled].filter(Boolean).length;
      expect(enders).toBeLessThanOrEqual(1);
      winners.add(rows.at(-1));
      if (forgets && enders === 0) expect([last, rows]).toEqual([true, ['order', 'stock']]);
      else expect(rows).toEqual(settled ? ['order', 'stock', 'voided'] : PAID);
      if (!forgets) expect(last.status).toBe(settled ? 410 : 201);
    }
    expect([winners.size > 1, await a.idempotency.unfinished()]).toEqual([true, []]);
  }, 120_000);

  test('an operation that is forgotten just before a resumer wins its key does not begin afresh', async () => {
    const shop = await oneShop();
    await shop.abandon('k');
    const store = await shop.idempotency.engine.store();
    const claim = store.claim.bind(store);
    store.claim = (request) => store.forget(request.id).then(() => claim(request));
    expect([await shop.idempotency.resume(addressOf('k')), await shop.rows('k')]).toEqual([
      false,
      ['order', 'stock'],
    ]);
  });

  test.each([
    ['go on', 'turned backward', 1, (other) => other.abandon('k', 'undo order', 402)],
    ['turn backward', 'resumed it', 402, (other) => other.idempotency.resume(addressOf('k'))],
    ['book again', 'resumed it', 1, (other) => other.idempotency.resume(addressOf('k'))],
  ])(
    'an owner that lost its lock cannot %s after another has %s',
    async (_, what, amount, takeOver) => {
      const [other, held] = [await oneShop(), gate()];
      const proxy = await TcpProxy.start(other.database.url);
      const stale = await oneShop({ database: { ...other.database, url: proxy.url } });
      const method = (shop, end) => async (order) => {
        for (const part of ['order', 'stock']) {
          await shop.idempotency.step(part, () => shop.write(part, order), {
            undo: () => shop.write(`undo ${part}`, order),
          });
        }
        await end();
        return shop.write('booked', order);
      };
      stale.method = method(stale, () =>
        held.pass().then(() => amount === 402 && Promise.reject(declined())),
      );
      other.method = method(other, () => what === 'turned backward' && Promise.reject(declined()));
      stale.route = (order, checkout) => checkout(order);
      const answer = stale.order('k', 402);
      await held.reached;
      proxy.refuse();
      await until(async () => (await other.locks()) === 0);
      await takeOver(other);
      const rows = await other.rows('k');
      expect(rows.at(-1)).toBe(what === 'resumed it' ? 'booked' : 'undo stock');

      proxy.accept();
      held.open();
      const { status } = await answer;
      await stale.close().then(() => proxy.stop());
      expect([status, await other.rows('k')]).toEqual([503, rows]);
    },
  );

  test('an undo that outlasts timeoutMs saves nothing, and no later one runs', async () => {
    const [shop, held, parts] = [await oneShop({ route: { timeoutMs: 1500 } }), gate(), []];
    shop.at = (part) => (parts.push(part), part === 'undo stock' && held.pass());
    expect((await shop.order('k', 402)).json.code).toBe('idempotency_timeout');
    shop.at = failOnceAt('undo order');
    held.open();
    expect([(await shop.order('k', 402)).status, (await shop.order('k', 402)).status]).toEqual([
      503, 402,
    ]);
    expect([parts.at(-1), await shop.rows('k')]).toEqual(['undo stock', UNDONE]);
  });
});
