import { Exclude } from 'class-transformer';
import { gate, sleep } from '../support/waiting.js';
import { failOnceAt } from './checkout.js';
import { addressOf, PAID, UNDONE } from './shop.js';

const VOIDED = { status: 410, body: { reason: 'voided' } };

export function settleTests(t) {
  const settle = (work = () => VOIDED, key = t.id) =>
    t.shop.idempotency.settle(addressOf(key), work);

  test('a client that comes back after its payment was voided gets that answer, and is not charged', async () => {
    const { shop, id } = t;
    await shop.abandon(id);
    const [listed] = await shop.idempotency.unfinished();
    await settle(async (operation) => {
      expect(operation).toEqual(listed);
      await shop.write('restocked', { id });
      return VOIDED;
    });
    const retry = await shop.order(id);
    expect(retry).toMatchObject({ status: 410, json: VOIDED.body, replayed: true });
    expect([retry.headers['content-type'], t.parts]).toEqual([
      expect.stringContaining('json'),
      ['restocked'],
    ]);
    expect([await shop.idempotency.unfinished(), await shop.idempotency.resume(listed)]).toEqual([
      [],
      false,
    ]);
    expect((await shop.order(id, 5)).status).toBe(422);
    await t.expectRows(['order', 'stock', 'restocked']);
  });

  test('the answer of settle() hides what is marked @Exclude()', async () => {
    class Receipt {
      id = 7;
      @Exclude() cardNumber = '4242';
    }
    await t.shop.abandon(t.id);
    await settle(() => ({ status: 201, body: new Receipt() }));
    expect((await t.shop.order(t.id)).text).toBe('{"id":7}');
  });

  test('an expired operation that is settled is not captured again, for another ttlMs', async () => {
    const { shop, id } = t;
    const run = () =>
      shop.idempotency.run({ ...addressOf(id), ttlMs: 1000 }, () => shop.service.checkout({ id }));
    shop.at = failOnceAt('charge');
    await expect(run()).rejects.toThrow('A passing fault');
    await sleep(1000);
    const unknown = { code: 'idempotency_outcome_unknown' };
    await expect(run()).rejects.toMatchObject(unknown);
    await expect(shop.idempotency.resume(addressOf(id))).rejects.toMatchObject(unknown);
    const body = { paid: id, at: new Date(0) };
    await settle(() => ({ status: 201, body }));
    const [{ record }, retry] = await Promise.all([shop.idempotency.find(addressOf(id)), run()]);
    expect(retry).toEqual({ result: body, replayed: true });
    expect(record.expiresAt - record.createdAt).toBeCloseTo(1000, -1);
    await t.expectRows(['order', 'stock']);
  });

  test('a restock in an undo survives the 402, where one in a catch would be rolled back', async () => {
    await t.shop.order(t.id, 402);
    expect(t.parts).toContain('booked');
    await t.expectRows(UNDONE);
  });

  test('settle() refuses a key that is running, finished, resumed or unknown', async () => {
    const { shop, id } = t;
    const [held, work] = [gate(), () => (t.parts.push('settled'), VOIDED)];
    shop.at = (part) => part === 'charge' && held.pass();
    const answer = shop.order(id);
    await held.reached;
    await expect(settle(work)).rejects.toMatchObject({ code: 'idempotency_key_in_flight' });
    expect(await shop.idempotency.find(addressOf(id))).toMatchObject({
      state: 'in_flight',
      route: 'Orders.create',
      steps: [{ name: 'order', result: { part: 'order' } }, { name: 'stock' }, { name: 'charge' }],
    });
    held.open();
    await answer;
    await shop.abandon(`${id} b`);
    await shop.idempotency.resume(addressOf(`${id} b`));
    for (const key of [id, `${id} b`, 'never sent']) {
      await expect(settle(work, key)).rejects.toThrow('needs an unfinished operation');
    }
    expect(t.parts).toEqual([]);
  });

  test('a retry waits for settle(), and forget() leaves its key alone', async () => {
    const { shop, id } = t;
    const held = gate();
    await shop.abandon(id);
    const settling = settle(() => held.pass().then(() => VOIDED));
    await held.reached;
    const retry = shop.order(id);
    expect(await shop.idempotency.forget(addressOf(id))).toBe(false);
    held.open();
    await settling;
    expect([(await retry).status, t.parts]).toEqual([410, []]);
  });

  test.each([
    ['throws', () => Promise.reject(new Error('No')), 'No'],
    ['returns nothing', () => {}, '{ status, body }'],
    ['returns a 503', () => ({ status: 503 }), '{ status, body }'],
    ['returns a 429', () => ({ status: 429 }), '{ status, body }'],
    ['calls step()', () => t.shop.idempotency.step('a', () => {}).catch(() => VOIDED), 'settle()'],
  ])('work that %s changes nothing', async (_, work, words) => {
    const { shop, id } = t;
    await shop.abandon(id);
    await expect(settle(() => shop.write('restocked', { id }).then(work))).rejects.toThrow(words);
    expect((await shop.order(id)).status).toBe(201);
    await t.expectRows(PAID);
  });

  test('an operation that is going backward can be settled, and run() gets the failure', async () => {
    const { shop, id } = t;
    const run = () =>
      shop.idempotency.run(addressOf(id), () => shop.service.checkout({ id, amount: 402 }));
    shop.at = failOnceAt('undo stock');
    await expect(run()).rejects.toMatchObject({ status: 503 });
    await settle();
    await expect(run()).rejects.toMatchObject({ status: 410, response: VOIDED.body });
  });

  test("unfinished() lists one client's operations, page by page", async () => {
    const { shop } = t;
    shop.at = (part) => (part === 'stock' ? Promise.reject(new Error('Down')) : undefined);
    for (const key of ['a', 'b']) {
      for (const client of ['bob', 'consumer:bob', '["t","1"]'])
        await shop.post('/orders', { client, key, body: {} });
    }
    for (const clientId of ['bob', 'consumer:bob', ['t', 1]]) {
      const [first] = await shop.idempotency.unfinished({ clientId, limit: 1 });
      const rest = await shop.idempotency.unfinished({ clientId, after: first });
      const owner = Array.isArray(clientId) ? '["t","1"]' : clientId;
      expect([first, ...rest]).toMatchObject(['a', 'b'].map((key) => ({ clientId: owner, key })));
    }
    await expect(shop.idempotency.unfinished({ clientId: null })).rejects.toThrow('"clientId"');
  });
}
