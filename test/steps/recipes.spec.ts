import {
  CheckoutService,
  Order,
  OrdersController,
  Processor,
} from '../../docs/snippets/checkout.js';
import {
  Bank,
  ExpiredOrders,
  PayoutsController,
  SecurePaymentsController,
} from '../../docs/snippets/step-recipes.js';
import { Charge } from '../support/charge.entity.js';
import { closeApps, oneApp } from '../support/suite.js';
import { until } from '../support/waiting.js';

/** A system that knows a call by its key. `during` runs after the call has had its effect. */
function keyed(answerTo) {
  const system = { calls: new Map(), during: () => {} };
  const call = async (subject, key) => {
    if (!system.calls.has(key)) system.calls.set(key, answerTo(subject));
    await system.during(subject);
    return system.calls.get(key);
  };
  return Object.assign(system, {
    charge: call,
    transfer: call,
    findCharge: async (key) => system.calls.get(key),
  });
}

async function start(resumeAfterMs) {
  const bank = keyed(({ id }) => ({ payeeId: id, rejected: id === 'closed' }));
  const processor = keyed(({ id, amount }) => ({
    id: `ch_${id}`,
    declined: amount === 402,
    redirectUrl: amount === 3 ? 'https://bank.test/confirm' : undefined,
  }));
  const t = await oneApp({
    options: { resumeAfterMs },
    typeorm: { entities: [Charge, Order] },
    controllers: [OrdersController, PayoutsController, SecurePaymentsController],
    providers: [
      CheckoutService,
      ExpiredOrders,
      { provide: Bank, useValue: bank },
      { provide: Processor, useValue: processor },
    ],
  });
  const orders = async () =>
    (await t.sql('SELECT * FROM orders ORDER BY id')).map(({ status, chargeId }) => [
      status,
      chargeId,
    ]);
  const event = (id, body) => t.post('/processor-events', { key: null, body: { id, ...body } });
  return { ...t, bank, processor, orders, event };
}

afterEach(closeApps);

test('the checkout keeps what a webhook sets during the charge, and cancels a declined order', async () => {
  const t = await start(false);
  t.processor.during = ({ id }) => id === 1 && t.sql(`UPDATE orders SET status = 'disputed'`);
  const answers = [];
  for (const amount of [1, 2, 402]) answers.push(await t.post('/orders', { body: { amount } }));
  expect(answers).toMatchObject([
    { json: { status: 'disputed' } },
    { json: { status: 'paid' } },
    { status: 402 },
  ]);
  expect(await t.orders()).toEqual([
    ['disputed', 'ch_1'],
    ['paid', 'ch_2'],
    ['cancelled', null],
  ]);
});

test('a payout pays each payee once, past a rejection and an outage, with no retry', async () => {
  const t = await start(50);
  t.bank.during = ({ id }) =>
    id === 'bob' && !t.outcomes.length && Promise.reject(new Error('No answer'));
  const request = {
    key: 'k',
    body: ['ann', 'closed', 'bob', 'ann'].map((id) => ({ id, amount: 1 })),
  };
  expect((await t.post('/payouts', request)).status).toBe(500);
  await until(() => t.outcomes.some(({ type }) => type === 'executed'));
  const transfers = [...t.bank.calls.values()];
  expect(transfers.map(({ payeeId }) => payeeId)).toEqual(['ann', 'closed', 'bob', 'ann']);
  expect([(await t.post('/payouts', request)).json, t.bank.calls.size]).toEqual([transfers, 4]);
});

test('a payment that needs 3-D Secure ends at once, and its webhook books or cancels it, early or late', async () => {
  const t = await start(false);
  t.processor.during = ({ id }) => id === 3 && t.event('early', { orderId: 3, chargeId: 'ch_3' });
  for (let n = 0; n < 3; n++) {
    expect((await t.post('/payments', { body: { amount: 3 } })).json.redirectUrl).toContain(
      'bank.test',
    );
  }
  expect([await t.idempotency.unfinished(), (await t.orders())[0]]).toEqual([
    [],
    ['pending', null],
  ]);
  await t.event('confirmed', { orderId: 1, chargeId: 'ch_1' });
  await t.event('failed', { orderId: 2 });
  expect(await t.orders()).toEqual([
    ['paid', 'ch_1'],
    ['cancelled', null],
    ['paid', 'ch_3'],
  ]);
});

test('settling an expired checkout books what was charged and cancels the rest', async () => {
  const t = await start(false);
  t.processor.during = () => Promise.reject(new Error('No answer'));
  const requests = [1, 402].map((amount) => ({ key: `${amount}`, body: { amount } }));
  for (const request of requests) await t.post('/orders', request);
  await t.sql(
    `UPDATE idempotency_steps SET started_at = started_at - interval '25h', expires_at = expires_at - interval '25h'`,
  );
  expect((await t.post('/orders', requests[0])).json.code).toBe('idempotency_outcome_unknown');
  for (const operation of await t.idempotency.unfinished())
    await t.app.get(ExpiredOrders).settle(operation);
  const retries = await Promise.all(requests.map((request) => t.post('/orders', request)));
  expect(retries).toMatchObject([{ status: 201, json: { chargeId: 'ch_1' } }, { status: 402 }]);
  expect([await t.orders(), t.processor.calls.size]).toEqual([
    [
      ['paid', 'ch_1'],
      ['cancelled', null],
    ],
    2,
  ]);
});
