import { payment } from '../../../apps/demo/src/tries.js';
import { until } from '../../support/waiting.js';
import { openShop, refund } from '../shop.js';

const ONCE = { orders: 1, charges: 1, booked: 1 };
const NOT_CHARGED = { orders: 1, charges: 0, booked: 0 };
const FLAKY = { card: 'tok_flaky' };

export function reconcilerTests() {
  let shop;
  afterEach(async () => expect(await shop.brokenRules()).toEqual([]));

  const statusOf = async (reference) =>
    (await shop.sql('SELECT status FROM payments WHERE reference = $1', [reference]))[0].status;

  describe('run by hand', () => {
    beforeAll(async () => (shop = await openShop()));
    afterAll(() => shop.close());

    test('it books an abandoned charge once, and a late retry gets that payment', async () => {
      await shop.pay('left', FLAKY);
      await Promise.all([shop.reconcile(), shop.reconcile()]);
      expect(await shop.count('left')).toEqual(ONCE);

      expect(await shop.pay('left', FLAKY)).toMatchObject({ status: 201 });
      expect(await shop.count('left')).toEqual(ONCE);
      expect(await shop.unfinished()).toEqual([]);
    });

    test('it cancels a payment that never reached the processor, and a late retry charges nothing', async () => {
      await shop.crashDuring(payment('unsent'), 'before the call is made');
      await shop.reconcile();
      expect(await statusOf('unsent')).toBe('canceled');

      expect(await shop.pay('unsent')).toMatchObject({ status: 402, body: { status: 'canceled' } });
      expect(await shop.count('unsent')).toEqual(NOT_CHARGED);
    });

    test('it frees the amount of a refund that never reached the processor', async () => {
      const { id } = (await shop.pay('refunded')).body;
      const call = refund(id, 'refund', 1500);
      await shop.crashDuring(call, 'before the call is made');
      await shop.reconcile();
      expect(await shop.send(call)).toMatchObject({ status: 402, body: { status: 'canceled' } });
      expect(await shop.get(id)).toMatchObject({ refunded: 0 });
    });

    test('more than a page of resolved operations hides no newer one', async () => {
      await Promise.all(Array.from({ length: 100 }, (_, n) => shop.pay(`page-${n}`, FLAKY)));
      await shop.pay('newest', FLAKY);
      await shop.reconcile();
      expect(await shop.count('newest')).toEqual(ONCE);
    });
  });

  describe('on its schedule', () => {
    beforeAll(async () => (shop = await openShop({ RECONCILE_AFTER_MS: '200' })));
    afterAll(() => shop.close());

    test('it books an abandoned charge', async () => {
      await shop.pay('scheduled', FLAKY);
      await until(async () => (await statusOf('scheduled')) === 'succeeded');
      expect(await shop.unfinished()).toEqual(['scheduled']);
    });

    test('an order with no call begun is canceled and forgotten only after its key expires', async () => {
      await shop.crashDuring(payment('stuck'), 'after the save commits');
      await shop.reconcile();
      expect(await statusOf('stuck')).toBe('pending');

      await shop.sql(
        `UPDATE idempotency_steps SET expires_at = now() - interval '1 hour' WHERE key = 'stuck'`,
      );
      await until(async () => !(await shop.unfinished()).includes('stuck'));
      expect(await statusOf('stuck')).toBe('canceled');
    });
  });
}
