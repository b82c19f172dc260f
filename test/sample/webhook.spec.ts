import { sign, SIGNATURE_HEADER } from '../../apps/payments/src/webhooks/signature.js';
import { WEBHOOK_SECRET } from '../chaos/fleet.js';
import { settlement } from '../chaos/operation.js';
import { openShop } from './shop.js';

let shop;
beforeAll(async () => (shop = await openShop()));
afterEach(async () => expect(await shop.brokenRules()).toEqual([]));
afterAll(() => shop.close());

function signedAs(call, signature) {
  return { ...call, headers: { [SIGNATURE_HEADER]: signature } };
}

test('redeliveries, and other events about the same charge, settle it once', async () => {
  const { id, chargeId } = (await shop.pay('settled')).body;
  const answers = await Promise.all(
    ['a', 'a', 'a', 'b', 'c'].map((event) => shop.send(settlement(event, chargeId))),
  );
  expect(answers.map(({ status }) => status)).toEqual(Array(5).fill(204));
  expect(answers.filter(({ replayed }) => replayed)).toHaveLength(2);
  expect(await shop.get(id)).toMatchObject({ status: 'settled' });
});

test("an event that comes before the processor's answer finds the order, and settles it", async () => {
  const answer = await shop.pay('eager', { card: 'tok_webhook_first' });
  expect(answer).toMatchObject({ status: 201, body: { status: 'settled' } });
  expect(await shop.count('eager')).toEqual({ orders: 1, charges: 1, booked: 1 });
});

test('an event that names only a charge not yet booked fails, and its redelivery settles', async () => {
  await shop.pay('late', { card: 'tok_flaky' });
  const [charge] = await shop.sql(
    `SELECT id FROM simulated_processor.operations WHERE request ->> 'reference' = 'late'`,
  );
  expect((await shop.send(settlement('early', charge.id))).status).toBe(404);

  const { id } = (await shop.pay('late', { card: 'tok_flaky' })).body;
  expect((await shop.send(settlement('early', charge.id))).status).toBe(204);
  expect(await shop.get(id)).toMatchObject({ status: 'settled' });
});

test('a badly signed event settles nothing and does not use up its id', async () => {
  const { id, chargeId } = (await shop.pay('signed')).body;
  const good = settlement('signed', chargeId);
  const anHourAgo = Math.floor(Date.now() / 1000) - 3600;
  for (const bad of [
    { ...good, headers: {} },
    signedAs(good, 't=1,v1=zz'),
    signedAs(good, sign(WEBHOOK_SECRET, JSON.stringify(good.body), anHourAgo)),
    signedAs(good, sign(WEBHOOK_SECRET, 'another body')),
    settlement('signed', chargeId, 'another secret'),
  ]) {
    expect((await shop.send(bad)).status).toBe(401);
  }
  expect(await shop.get(id)).toMatchObject({ status: 'succeeded' });
  expect(await shop.send(good)).toMatchObject({ status: 204, replayed: false });
});

test.each([
  [204, { id: 'other-type', type: 'charge.updated' }],
  [204, { id: 'new-field', type: 'charge.updated', addedLater: true }],
  [400, { type: 'charge.settled' }],
  [400, { id: 'no-charge', type: 'charge.settled', chargeId: undefined }],
])('answers %d to %j and settles nothing', async (status, fields) => {
  const { id, chargeId } = (await shop.pay('untouched')).body;
  const call = { path: '/webhooks/processor', body: { chargeId, ...fields } };
  const answer = await shop.send(signedAs(call, sign(WEBHOOK_SECRET, JSON.stringify(call.body))));
  expect(answer.status).toBe(status);
  expect(await shop.get(id)).toMatchObject({ status: 'succeeded' });
});
