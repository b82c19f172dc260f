import { payment } from '../../apps/demo/src/tries.js';
import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { until } from '../support/waiting.js';
import { openShop, refund } from './shop.js';

const ONCE = { orders: 1, charges: 1, booked: 1 };
const NOT_CHARGED = { orders: 1, charges: 0, booked: 0 };
const FLAKY = { card: 'tok_flaky' };
const DECLINED = { card: 'tok_declined' };

/** The shop resumes nothing. It leaves operations of every kind, and then a second process starts. */
let shop, resumer, refunded, freed;

beforeAll(async () => {
  shop = await openShop();
  refunded = (await shop.pay('refunded')).body.id;
  freed = (await shop.pay('freed')).body.id;
  // More than a page of the reconciler's.
  const expired = Array.from({ length: 101 }, (_, n) => `expired-${n}`);
  await Promise.all(['left', ...expired].map((key) => shop.pay(key, FLAKY)));
  await shop.crashDuring(payment('undoing', DECLINED), 'before the undo commits');
  await shop.crashDuring(refund(refunded, 'refund', 1500), 'before the call commits');
  await shop.crashDuring(refund(freed, 'expired-refund', 1500), 'before the call is made');
  await shop.crashDuring(payment('expired-order'), 'after the save commits');
  // The start moves too, since a settled answer is kept for as long as its operation was.
  await shop.sql(`UPDATE idempotency_steps SET expires_at = now(), started_at = started_at - interval '1 day'
    WHERE key LIKE 'expired-%'`);
  expect(await shop.unfinished()).toHaveLength(106);

  resumer = await SampleProcess.start({ ...shop.env, RESUME_AFTER_MS: '200' });
  await until(async () => (await shop.sql('SELECT FROM idempotency_steps')).length === 0, 60_000);
  await resumer.server.stop();
}, 180_000);
afterEach(async () => expect(await shop.brokenRules()).toEqual([]));
afterAll(() => Promise.all([shop.close(), resumer?.server.stop()]));

test.each(['left', 'expired-100'])(
  'the charge "%s" is booked, and a late retry gets it',
  async (key) => {
    expect(await shop.count(key)).toEqual(ONCE);
    const { status, body } = await shop.pay(key, FLAKY);
    expect([status, body]).toEqual([201, await shop.get(body.id)]);
    expect(await shop.count(key)).toEqual(ONCE);
  },
);

test('an interrupted undo is finished, and a late retry gets the decline', async () => {
  expect(await shop.count('undoing')).toEqual({ ...NOT_CHARGED, undone: 1 });
  const { status, body } = await shop.pay('undoing', DECLINED);
  expect([status, body]).toEqual([402, await shop.get(body.id)]);
});

test('a refund is booked', async () => {
  const booked = await shop.sql('SELECT status FROM refunds WHERE payment_id = $1', [refunded]);
  expect(booked).toEqual([{ status: 'succeeded' }]);
  expect((await shop.send(refund(refunded, 'refund', 1500))).status).toBe(201);
  expect(await shop.get(refunded)).toMatchObject({ refunded: 1500 });
});

test('what expired before it reached the processor is canceled, and a late retry moves no money', async () => {
  const canceled = { status: 402, body: { status: 'canceled' } };
  expect(await shop.pay('expired-order')).toMatchObject(canceled);
  expect(await shop.count('expired-order')).toEqual(NOT_CHARGED);
  expect(await shop.send(refund(freed, 'expired-refund', 1500))).toMatchObject(canceled);
  expect(await shop.get(freed)).toMatchObject({ refunded: 0 });
});
