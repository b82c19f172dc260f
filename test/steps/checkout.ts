import { HttpException } from '@nestjs/common';
import { newKey } from '../support/http-client.js';

/** A card processor that knows a call by its key, and refuses a key sent with another order. */
export function fakeProcessor() {
  const charges = new Map();
  return {
    charges,
    charge({ id, amount }, key) {
      if (!charges.has(key)) charges.set(key, { id: `ch_${newKey()}`, order: id, amount });
      const charge = charges.get(key);
      if (charge.order === id && charge.amount === amount) return charge;
      throw new Error('The processor refuses a key with other parameters');
    },
  };
}

/** Saves an order, charges it, and books the charge. `at(point)` may watch, wait or throw. */
export const checkout =
  (processor, at = () => {}) =>
  async ({ idempotency, charges, body }) => {
    const order = await idempotency.step('order', async () => {
      const saved = await charges.save({ amount: body?.amount ?? 1 });
      await at('ordered', saved);
      return saved;
    });
    const charge = await idempotency.step('charge', async ({ key }) => {
      const made = await processor.charge(order, key);
      await at('charged', made);
      return made;
    });
    await charges.update(order.id, { reference: charge.id });
    await at('booked');
    return { order: order.id, charge: charge.id };
  };

/** The README's checkout, which passes the status of Stripe's errors on to its own client. */
export const stripeCheckout =
  (stripe) =>
  async ({ idempotency, charges, body: { amount } }) => {
    const order = await idempotency.step('order', () => charges.save({ amount }));
    const charge = await idempotency
      .step('charge', ({ key }) =>
        stripe.paymentIntents.create({ amount, currency: 'eur' }, { idempotencyKey: key }),
      )
      .catch((error) => Promise.reject(new HttpException(error.message, error.statusCode)));
    await charges.update(order.id, { reference: charge.id });
    return charges.findOneByOrFail({ id: order.id });
  };

/** For `at`: throws the first time that the handler comes to `point`. */
export function failOnceAt(point, error = new Error('A passing fault')) {
  let hasFailed = false;
  return (reached) => {
    if (reached !== point || hasFailed) return;
    hasFailed = true;
    throw error;
  };
}

/** A handler of steps that do nothing but note that they ran. It fails before its answer on request. */
export const stepsNamed =
  (names, { ran = [], fails = false } = {}) =>
  async ({ idempotency }) => {
    for (const name of names) await idempotency.step(name, () => void ran.push(name));
    if (fails) throw new Error('A passing fault');
  };

/** Leaves an operation of Alice's unfinished after the steps `names`, and gives its address. */
export async function leaveUnfinished(t, names = ['a', 'b'], key = newKey()) {
  t.script.handler = stepsNamed(names, { fails: true });
  expect((await t.post('/run', { key })).status).toBe(500);
  return { clientId: 'alice', key };
}

export const refusal = ({ status, json }) => [status, json.code];
