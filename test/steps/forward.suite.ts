import { HttpException } from '@nestjs/common';
import { logs } from '../support/app.js';
import { gate, sleep } from '../support/waiting.js';
import { failOnceAt, refusal } from './checkout.js';
import { addressOf, declined, PAID, UNDONE } from './shop.js';

const CHANGED = [500, 'idempotency_steps_changed'];

export function forwardTests(t) {
  const step = (...args) => t.shop.idempotency.step(...args);
  const resume = () => t.shop.idempotency.resume(addressOf(t.id));

  test('resume() finishes the method, and a late retry runs only the route', async () => {
    const { shop, id } = t;
    await shop.abandon(id);
    expect(await shop.idempotency.unfinished()).toMatchObject([
      { resumable: 'checkout', route: 'Orders.create' },
    ]);
    expect([await resume(), await resume(), t.parts]).toEqual([true, false, ['charge', 'booked']]);
    expect(await shop.idempotency.unfinished()).toEqual([]);
    expect(await shop.idempotency.find(addressOf(id))).toEqual({
      state: 'resumed',
      result: { paid: id, at: new Date(0) },
    });
    expect(shop.outcomes.at(-1)).toMatchObject({
      source: 'resume',
      operation: 'checkout',
      type: 'executed',
      key: id,
    });

    expect((await shop.order(id, 5)).status).toBe(422);
    const answers = await Promise.all([shop.order(id), shop.order(id), shop.order(id)]);
    expect(answers).toMatchObject(Array(3).fill({ status: 201, json: { paid: id, year: 1970 } }));
    expect(answers.filter(({ replayed }) => !replayed)).toHaveLength(1);
    expect([t.parts, await shop.state(id)]).toEqual([['charge', 'booked'], 'finished']);
    await t.expectRows(PAID);
  });

  test('a final failure while resuming runs the undos, and is kept for the late retry', async () => {
    const { shop, id } = t;
    await shop.abandon(id, 'charge', 402);
    expect(await resume()).toBe(true);
    expect(await shop.idempotency.find(addressOf(id))).toMatchObject({
      state: 'resumed',
      error: { status: 402, response: { reason: 'declined' } },
    });
    t.parts.length = 0;
    expect(await shop.order(id, 402)).toMatchObject({ status: 402, json: { reason: 'declined' } });
    expect([t.parts, await shop.state(id)]).toEqual([[], 'finished']);
    await t.expectRows(UNDONE);
  });

  test("an SDK's thrown 402 is answered alike by the first call and after a resume", async () => {
    const { shop, id } = t;
    const thrown = Object.assign(new Error('Your card was declined.'), { statusCode: 402 });
    await shop.abandon(`${id} resumed`);
    shop.at = (part) => (part === 'charge' ? Promise.reject(thrown) : undefined);
    await shop.idempotency.resume(addressOf(`${id} resumed`));
    const answer = { status: 402, json: { statusCode: 402, message: thrown.message } };
    const answers = [await shop.order(`${id} resumed`), await shop.order(id)];
    expect(answers).toMatchObject([answer, answer]);
    expect(shop.outcomes.at(-1).error.cause).toBe(thrown);
    await t.expectRows(['order', 'stock', 'undo stock', 'undo order']);
  });

  test("resume() finishes a route's undos, and stores the route's answer", async () => {
    const { shop, id } = t;
    await shop.abandon(id, 'undo order', 402);
    expect([await resume(), t.parts]).toEqual([true, ['undo order']]);
    expect(await shop.order(id, 402)).toMatchObject({
      status: 402,
      replayed: true,
      json: { reason: 'declined' },
    });
    await t.expectRows(UNDONE);
  });

  test("a late retry finishes a resumer's undos, and its route shapes the failure", async () => {
    const { shop, id } = t;
    await shop.abandon(id, 'charge', 402);
    shop.at = failOnceAt('undo order');
    await expect(resume()).rejects.toMatchObject({ code: 'idempotency_step_unfinished' });
    shop.route = (order, checkout) =>
      checkout(order).catch(({ response }) =>
        Promise.reject(new HttpException({ shaped: response }, 422)),
      );
    shop.at = failOnceAt('undo order');
    expect((await shop.order(id, 402)).status).toBe(503);
    expect(await shop.order(id, 402)).toMatchObject({
      status: 422,
      json: { shaped: { reason: 'declined' } },
    });
    await t.expectRows(UNDONE);
  });

  test.each([
    new Error('Down'),
    new HttpException('Running', 409),
    new HttpException('Slow down', 429),
  ])('after error %# while resuming, the operation stays unfinished', async (error) => {
    await t.shop.abandon(t.id);
    t.shop.at = failOnceAt('charge', error);
    await expect(resume()).rejects.toThrow(error.message);
    expect([await t.shop.state(t.id), await resume()]).toEqual(['unfinished', true]);
    await t.expectRows(PAID);
  });

  test('a late retry that fails, or no longer calls the method, leaves its result for the next', async () => {
    const { shop, id } = t;
    await shop.abandon(id);
    await resume();
    for (const route of [
      () => 'fine',
      () => Promise.reject(declined()),
      () => step('order', () => {}),
    ]) {
      shop.route = route;
      expect(refusal(await shop.order(id))).toEqual(CHANGED);
    }
    shop.route = (order, checkout) => checkout(order).then(() => Promise.reject(new Error('Down')));
    expect((await shop.order(id)).status).toBe(500);
    shop.route = undefined;
    expect((await shop.order(id)).status).toBe(201);
    await t.expectRows(PAID);
  });

  test('a 4xx after a method with undos has returned is refused, resumed or not', async () => {
    const { shop, id } = t;
    shop.route = (order, checkout) => checkout(order).then(() => Promise.reject(declined()));
    expect(refusal(await shop.order(id))).toEqual([500, 'idempotency_misuse']);
    await resume();
    expect(refusal(await shop.order(id))).toEqual([500, 'idempotency_misuse']);
    expect(logs.join()).toContain('Throw it inside that method');
    await t.expectRows(PAID);
    shop.method = () => step('charge', () => {});
    expect((await shop.order(`${id} b`)).status).toBe(402);
  });

  test("a final failure is undone and kept even if the caller's own is not stored", async () => {
    const { shop, id } = t;
    const work = () =>
      shop.service
        .checkout({ id })
        .catch(({ status }) => Promise.reject(new Error(`Got ${status}`)));
    shop.at = failOnceAt('charge', declined());
    await expect(shop.idempotency.run(addressOf(id), work)).rejects.toThrow('Got 402');
    expect([await shop.state(id), await resume()]).toEqual(['resumed', false]);
    await expect(shop.idempotency.run(addressOf(id), work)).rejects.toThrow('Got 402');
    await t.expectRows(['order', 'stock', 'undo stock', 'undo order']);
  });

  test('the method gets the same arguments when it resumes, whatever it did to them', async () => {
    const { shop, id } = t;
    const [given, seen] = [
      [new Date(5), 7n, undefined, new Map([[1, Buffer.alloc(100_000, 1)]])],
      [],
    ];
    shop.route = (order, checkout) => checkout(order, ...given);
    shop.method = async (order, ...rest) => {
      seen.push([order.id, ...rest]);
      order.id = 'changed';
      return step('charge', () => shop.write('charge', order)).then(() => rest[3]);
    };
    await shop.abandon(id);
    await resume();
    expect(seen).toEqual([
      [id, ...given],
      [id, ...given],
    ]);
    shop.route = async (order, checkout) => (await checkout(order)).get(1).length;
    expect((await shop.order(id)).json).toBe(100_000);
  });

  test('an override that converts the arguments does not convert them twice', async () => {
    const { shop, id } = t;
    const [{ checkout }, amounts] = [shop.service, []];
    const inCents = (order) =>
      checkout.call(shop.service, { ...order, amount: order.amount * 100 });
    shop.service.checkout = inCents;
    try {
      await shop.abandon(id, 'charge', 5);
      shop.at = (part, { amount }) => part === 'charge' && amounts.push(amount);
      await resume();
    } finally {
      delete shop.service.checkout;
    }
    expect(amounts).toEqual([500]);
  });

  test.each([
    [
      'an argument that cannot be stored',
      (order, checkout) => checkout({ ...order, done() {} }),
      /arguments of @Resumable.*done/,
      [],
    ],
    [
      'a step before the method',
      (order, checkout) => step('a', () => {}).then(() => checkout(order)),
      /must hold all/,
      [],
    ],
    [
      'a step after the method',
      (order, checkout) => checkout(order).then(() => step('a', () => {})),
      /Move the step/,
      PAID,
    ],
    ['a second call', (order, checkout) => checkout(order).then(checkout), /called once/, PAID],
  ])('%s is an error that names the fix, even if it is caught', async (_, route, words, parts) => {
    t.shop.route = (order, checkout) => route(order, checkout).catch(() => 'fine');
    expect(refusal(await t.shop.order(t.id))).toEqual([500, 'idempotency_misuse']);
    expect([logs.join(), t.parts]).toEqual([expect.stringMatching(words), parts]);
  });

  test('a method whose steps have changed runs none of them', async () => {
    await t.shop.abandon(t.id);
    for (const method of [() => step('other', () => t.parts.push('other')), () => 'no steps']) {
      t.shop.method = method;
      await expect(resume()).rejects.toMatchObject({ code: CHANGED[1] });
    }
    expect([t.parts, await t.shop.state(t.id)]).toEqual([[], 'unfinished']);
  });

  test('resume() refuses a key that is running, and an operation of no such method', async () => {
    const { shop, id } = t;
    const held = gate();
    shop.at = (part) => part === 'charge' && held.pass();
    const answer = shop.order(id);
    await held.reached;
    await expect(resume()).rejects.toMatchObject({ code: 'idempotency_key_in_flight' });
    held.open();
    await answer;
    shop.route = (order) => step('charge', () => shop.write('charge', order));
    await shop.abandon('plain');
    await expect(shop.idempotency.resume(addressOf('plain'))).rejects.toThrow('Use settle()');
  });

  test('an operation of run() keeps its limits, and expires like a key once it is resumed', async () => {
    const { shop, id } = t;
    const run = (key, limits) =>
      shop.idempotency.run({ ...addressOf(key), ...limits }, () =>
        shop.service.checkout({ id: key }),
      );
    shop.at = failOnceAt('charge');
    await expect(run(id, { ttlMs: 2000, maxResponseBytes: 200 })).rejects.toThrow(
      'A passing fault',
    );
    shop.method = async (order) => {
      shop.method = undefined;
      for (const part of ['order', 'stock', 'charge']) await step(part, () => ({ part, order }));
      return 'x'.repeat(300);
    };
    await expect(resume()).rejects.toMatchObject({ code: 'idempotency_response_too_large' });
    expect([await resume(), await shop.state(id)]).toEqual([true, 'resumed']);
    await sleep(2000);
    expect(await shop.state(id)).toBeUndefined();
    if (t.isPostgres)
      expect([await shop.idempotency.prune(), await shop.count('idempotency_steps')]).toEqual([
        1, 0,
      ]);
  });
}
