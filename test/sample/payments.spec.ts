import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { payment } from '../../apps/demo/src/tries.js';
import { issueApiKey } from '../../apps/payments/src/merchants/add-merchant.js';
import { SimulatedProcessor } from '../../apps/payments/src/processor/simulated-processor.js';
import { TcpProxy } from '../support/tcp-proxy.js';
import { until } from '../support/waiting.js';
import { openShop, refund } from './shop.js';

const ONCE = { orders: 1, charges: 1, booked: 1 };
const ONLY_CHARGED = { orders: 1, charges: 1, booked: 0 };
const NOTHING = { orders: 0, charges: 0, booked: 0 };

let shop;
beforeAll(async () => (shop = await openShop()));
afterEach(async () => expect(await shop.brokenRules()).toEqual([]));
afterAll(() => shop.close());

test('a payment is charged and posted once, and its retry gets the same bytes', async () => {
  const first = await shop.pay('plain');
  expect(first).toMatchObject({ status: 201, body: { amount: 1999, status: 'succeeded' } });
  expect(first.body).not.toHaveProperty('merchantId');
  expect(await shop.pay('plain')).toEqual({ ...first, replayed: true });
  expect(await shop.get(first.body.id)).toEqual(first.body);
  expect(await shop.count('plain')).toEqual(ONCE);
});

test('a decline undoes its order, answers 402 and is replayed', async () => {
  const first = await shop.pay('declined', { card: 'tok_declined' });
  expect(first).toMatchObject({ status: 402, body: { status: 'declined' } });
  expect(await shop.pay('declined', { card: 'tok_declined' })).toEqual({
    ...first,
    replayed: true,
  });
  expect(await shop.count('declined')).toEqual({ ...NOTHING, orders: 1, undone: 1 });
});

test("after the processor's answer is lost, a retry finishes with one charge", async () => {
  expect((await shop.pay('flaky', { card: 'tok_flaky' })).status).toBe(502);
  expect(await shop.count('flaky')).toEqual(ONLY_CHARGED);
  expect(await shop.pay('flaky', { card: 'tok_flaky' })).toMatchObject({
    status: 201,
    replayed: false,
  });
  expect(await shop.count('flaky')).toEqual(ONCE);
});

test("the processor's 409 for a call that still runs ends nothing", async () => {
  const call = () => shop.pay('busy', { card: 'tok_flaky' });
  const runUntil = (time) =>
    shop.sql(
      `UPDATE simulated_processor.operations SET runs_until = $1 WHERE request ->> 'reference' = 'busy'`,
      [time],
    );
  await call();
  await runUntil('infinity');
  expect(await call()).toMatchObject({
    status: 503,
    body: { code: 'idempotency_step_unfinished' },
  });
  expect(await shop.unfinished()).toContain('busy');
  await runUntil('-infinity');
  expect((await call()).status).toBe(201);
  expect(await shop.count('busy')).toEqual(ONCE);
});

test('a server that ends each connection as it starts does not end the process', async () => {
  const proxy = await TcpProxy.start(shop.directUrl);
  proxy.endAtStart();
  const program = `
      import { withMigratedDatabase } from './build/apps/payments/src/database/data-source.js';
      import { SimulatedProcessor } from './build/apps/payments/src/processor/simulated-processor.js';
      const databaseUrl = process.argv[1];
      const processor = new SimulatedProcessor({ databaseUrl });
      const ends = await Promise.allSettled([withMigratedDatabase(databaseUrl), processor.findOrVoid('k')]);
      console.log(ends.map(({ status }) => status).join());`;
  const args = ['--input-type=module', '-e', program, proxy.url];
  const { stdout } = await promisify(execFile)(process.execPath, args).finally(() => proxy.stop());
  expect(stdout).toContain('rejected,rejected');
});

test('after a crash, only the original request can use the key, and it charges once', async () => {
  const other = (await shop.pay('other')).body;
  await shop.crashDuring(payment('crash'), 'before the call commits');
  expect(await shop.count('crash')).toEqual(ONLY_CHARGED);

  const reused = { status: 422, body: { code: 'idempotency_key_reused' } };
  expect(await shop.pay('crash', { amount: 5000 })).toMatchObject(reused);
  expect(await shop.pay('crash', { currency: 'JPY' })).toMatchObject(reused);
  expect(await shop.send(refund(other.id, 'crash', 1))).toMatchObject(reused);

  expect(await shop.pay('crash')).toMatchObject({ status: 201, body: { amount: 1999 } });
  expect(await shop.count('crash')).toEqual(ONCE);
});

test('a key that has expired makes a new payment, with a charge of its own', async () => {
  const first = await shop.pay('expired');
  await shop.sql(`UPDATE idempotency_keys SET expires_at = now() WHERE key = 'expired'`);
  const second = await shop.pay('expired', { amount: 5000, reference: 'next' });
  expect(second).toMatchObject({ status: 201, replayed: false });
  expect(second.body.chargeId).not.toBe(first.body.chargeId);
  expect(await shop.count('next')).toEqual(ONCE);
});

test('answers and the results of steps are stored sealed', async () => {
  await shop.pay('sealed', { reference: 'a secret wish' });
  await shop.pay('sealed-step', { reference: 'a secret plan', card: 'tok_flaky' });
  const rows = await shop.sql(
    `SELECT k::text AS row FROM idempotency_keys k WHERE key LIKE 'sealed%'
       UNION ALL SELECT s::text FROM idempotency_steps s WHERE key LIKE 'sealed%'`,
  );
  expect(rows.length).toBeGreaterThan(2);
  const inTheClear = new RegExp(`a secret|${Buffer.from('a secret').toString('hex')}`);
  expect(JSON.stringify(rows)).not.toMatch(inTheClear);
});

test('the processor acts once for a key, and refuses it with other parameters or while it runs', async () => {
  const processor = new SimulatedProcessor({ databaseUrl: shop.url, processorLatencyMs: 0 });
  const request = { amount: 100, currency: 'USD', card: 'tok_approved' };
  try {
    const charge = await processor.charge('direct', request);
    expect(await processor.charge('direct', request)).toEqual(charge);
    await expect(processor.charge('direct', { ...request, amount: 101 })).rejects.toMatchObject({
      statusCode: 400,
      message: expect.stringContaining('other parameters'),
    });
    const slow = { ...request, card: 'tok_slow' };
    const twice = await Promise.allSettled([1, 2].map(() => processor.charge('direct-slow', slow)));
    expect(twice.map(({ value, reason }) => value?.status ?? reason.statusCode).sort()).toEqual([
      409,
      'succeeded',
    ]);
    expect(await processor.refund('too-much', { chargeId: charge.id, amount: 101 })).toEqual({
      status: 'declined',
      id: null,
    });
  } finally {
    await processor.onApplicationShutdown();
    await shop.sql(`DELETE FROM simulated_processor.operations WHERE key LIKE 'direct%'`);
  }
});

test.each([
  ['amount', 0],
  ['amount', -5],
  ['amount', 19.99],
  ['amount', '1999'],
  ['amount', 100_000_000],
  ['amount', 2 ** 53],
  ['currency', 'usd'],
  ['card', '4242424242424242'],
  ['reference', 'nul\0'],
  ['reference', 'half\ud83d'],
  ['reference', 7],
  ['status', 'settled'],
])('%s %j is refused by name, before any charge', async (field, value) => {
  const { status, body } = await shop.pay('invalid', { [field]: value });
  expect(status).toBe(400);
  expect(body.message.join()).toContain(field);
  expect(await shop.count('invalid')).toEqual(NOTHING);
});

test.each([[[]], [[payment('invalid').body]], [undefined]])(
  'the body %j is refused',
  async (body) => {
    expect((await shop.send({ path: '/payments', key: 'invalid', body })).status).toBe(400);
  },
);

test('the largest amount and any ordinary text are kept as sent', async () => {
  const changes = { amount: 99_999_999, reference: `O'Hara's "café" 😀 $1 \\` };
  const { body } = await shop.pay('largest', changes);
  expect(await shop.get(body.id)).toMatchObject(changes);
});

test('merchants share neither keys nor payments', async () => {
  const apiKey = await issueApiKey(shop.url, 'Second shop');
  const ours = await shop.pay('shared-key');
  const theirs = await shop.send({ ...payment('shared-key', { reference: 'theirs' }), apiKey });
  expect(theirs).toMatchObject({ status: 201, replayed: false });
  expect(await shop.get(ours.body.id, apiKey)).toMatchObject({ statusCode: 404 });
  expect((await shop.send({ ...refund(ours.body.id, 'not-mine', 1), apiKey })).status).toBe(404);
});

test.each([undefined, 'sk_wrong'])('the API key %j gets no replay', async (apiKey) => {
  await shop.pay('private');
  expect((await shop.send({ ...payment('private'), apiKey })).status).toBe(401);
});

test('an API key that is revoked stops working', async () => {
  const call = { ...payment('revoked'), apiKey: await issueApiKey(shop.url, 'Closed shop') };
  expect((await shop.send(call)).status).toBe(201);
  await shop.sql(`UPDATE merchants SET api_key_hash = 'revoked' WHERE name = 'Closed shop'`);
  await until(async () => (await shop.send(call)).status === 401);
});

test('Swagger UI is served, and its document shows the key and the answers', async () => {
  expect(await (await fetch(`${shop.origin}/docs`)).text()).toContain('swagger-ui');
  const { paths } = await (await fetch(`${shop.origin}/docs-json`)).json();
  const { parameters, responses } = paths['/payments'].post;
  expect(parameters).toEqual([
    expect.objectContaining({ name: 'Idempotency-Key', required: true }),
  ]);
  expect(Object.keys(responses)).toEqual(expect.arrayContaining(['201', '402', '409', '422']));
});
