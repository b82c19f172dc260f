import { openShop, refund } from './shop.js';

let shop;
beforeAll(async () => (shop = await openShop()));
afterEach(async () => expect(await shop.brokenRules()).toEqual([]));
afterAll(() => shop.close());

const paid = async (key) => (await shop.pay(key, { amount: 1000 })).body.id;
const refused = (code) => ({ status: 409, body: { code } });

test('partial refunds add up to the payment and no further', async () => {
  const id = await paid('partial');
  const first = await shop.send(refund(id, 'partial-1', 600));
  expect(await shop.send(refund(id, 'partial-1', 600))).toEqual({ ...first, replayed: true });
  expect(await shop.send(refund(id, 'partial-2', 401))).toMatchObject(
    refused('refund_exceeds_payment'),
  );
  expect((await shop.send(refund(id, 'partial-3', 400))).status).toBe(201);
  expect(await shop.get(id)).toMatchObject({ refunded: 1000 });
});

test('of twenty racing refunds, only those that fit are paid', async () => {
  const id = await paid('race');
  const answers = await Promise.all(
    Array.from({ length: 20 }, (_, index) => shop.send(refund(id, `race-${index}`, 300))),
  );
  expect(answers.map(({ status, body }) => body.code ?? status).sort()).toEqual([
    ...Array(3).fill(201),
    ...Array(17).fill('refund_exceeds_payment'),
  ]);
  expect(await shop.get(id)).toMatchObject({ refunded: 900 });
});

test('a refund cut short by a crash keeps its share until its retry records it', async () => {
  const id = await paid('crash');
  await shop.crashDuring(refund(id, 'crash-1', 700), 'before the call commits');
  expect(await shop.get(id)).toMatchObject({ refunded: 700 });

  expect(await shop.send(refund(id, 'crash-2', 700))).toMatchObject(
    refused('refund_exceeds_payment'),
  );
  expect((await shop.send(refund(id, 'crash-1', 100))).status).toBe(422);
  expect((await shop.send(refund(id, 'crash-3', 300))).status).toBe(201);
  expect((await shop.send(refund(id, 'crash-1', 700))).status).toBe(201);
  expect(await shop.get(id)).toMatchObject({ refunded: 1000 });
});

test('a refund that the processor declines gives its amount back', async () => {
  const { id, chargeId } = (await shop.pay('spent', { amount: 1000 })).body;
  await shop.sql('UPDATE simulated_processor.operations SET refunded = 900 WHERE id = $1', [
    chargeId,
  ]);
  const { status, body } = await shop.send(refund(id, 'spent-1', 600));
  expect([status, body]).toMatchObject([402, { status: 'declined', amount: 600 }]);
  expect(body).not.toHaveProperty('processorRefundId');
  expect(await shop.get(id)).toMatchObject({ refunded: 0 });
});

test('a declined payment cannot be refunded', async () => {
  const { id } = (await shop.pay('declined', { card: 'tok_declined' })).body;
  expect(await shop.send(refund(id, 'declined-1', 1))).toMatchObject(refused('payment_declined'));
});

test.each([0, -100, 2 ** 31])('a refund of %d is refused', async (amount) => {
  expect((await shop.send(refund(await paid('invalid'), 'invalid-1', amount))).status).toBe(400);
});
