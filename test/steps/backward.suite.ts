import { HttpException } from '@nestjs/common';
import { gate, until } from '../support/waiting.js';
import { failOnceAt, refusal } from './checkout.js';
import { addressOf, declined, PAID, UNDONE } from './shop.js';

const UNFINISHED = [503, 'idempotency_step_unfinished'];
const DECLINED = { status: 402, text: '{"reason":"declined"}' };

export function backwardTests(t) {
  const step = (...args) => t.shop.idempotency.step(...args);
  const reserve = (order) =>
    step('stock', () => t.shop.write('stock', order), {
      undo: () => t.shop.write('undo stock', order),
    });

  test('a final 4xx runs the undos last first, with keys of their own, and is then stored', async () => {
    const { shop, id } = t;
    const keys = [];
    shop.at = (part, _, key) => void (key && keys.push(key));
    expect(await shop.order(id, 402)).toMatchObject({ ...DECLINED, replayed: false });
    expect(await shop.order(id, 402)).toMatchObject({ ...DECLINED, replayed: true });
    expect([keys.length, new Set(keys).size, await shop.idempotency.unfinished()]).toEqual([
      3,
      3,
      [],
    ]);
    await t.expectRows(UNDONE);
  });

  test('a success and a 5xx undo nothing', async () => {
    const { shop, id } = t;
    await shop.abandon(id, 'booked');
    expect((await shop.order(id)).json).toEqual({ paid: id, year: 1970 });
    await t.expectRows(PAID);
    expect(t.parts).toEqual(['booked']);
  });

  test('a 4xx that is not final undoes nothing', async () => {
    t.shop.at = failOnceAt('charge', new HttpException('Still running', 409));
    expect(refusal(await t.shop.order(t.id))).toEqual(UNFINISHED);
    expect((await t.shop.order(t.id)).status).toBe(201);
    await t.expectRows(PAID);
  });

  test('a step that throws the failure is not undone, and those before it are', async () => {
    t.shop.at = failOnceAt('stock', declined());
    expect(await t.shop.order(t.id)).toMatchObject(DECLINED);
    await t.expectRows(['order', 'undo order']);
  });

  test.each([new Error('A passing fault'), new HttpException('Not found', 404)])(
    'after an undo throws error %#, the operation goes only backward, and gives its first failure',
    async (error) => {
      const { shop, id } = t;
      const [failOnce, keys] = [failOnceAt('undo order', error), []];
      shop.at = (part, _, key) => {
        if (part === 'charge') throw declined();
        if (part === 'undo order') keys.push(key);
        failOnce(part);
      };
      expect(refusal(await shop.order(id))).toEqual(UNFINISHED);
      const [{ isUndoing, steps }] = await shop.idempotency.unfinished();
      expect([isUndoing, steps.map(({ name, finishedAt }) => [name, !!finishedAt])]).toEqual([
        true,
        [
          ['order', true],
          ['stock', true],
          ['charge', false],
          ['undo stock', true],
          ['undo order', false],
        ],
      ]);

      // The card would now be accepted.
      shop.at = (part, _, key) => void (t.parts.push(part), keys.push(key));
      expect(await shop.order(id)).toMatchObject(DECLINED);
      expect([t.parts, keys]).toEqual([['undo order'], [steps[4].key, steps[4].key]]);
      await t.expectRows(['order', 'stock', 'undo stock', 'undo order']);
    },
  );

  test('a handler that swallows the stop of a backward retry changes nothing', async () => {
    const { shop, id } = t;
    shop.route = (order) => reserve(order).then(() => Promise.reject(declined()));
    await shop.abandon(id, 'undo stock');
    shop.route = async (order) => {
      await reserve(order).catch(() => {});
      await step('charge', () => shop.write('charge', order)).catch(() => {});
      return shop.write('booked', order);
    };
    expect(await shop.order(id)).toMatchObject(DECLINED);
    expect(t.parts).not.toContain('charge');
    await t.expectRows(['stock', 'undo stock']);
  });

  test('a deploy that drops an undo which has begun is refused', async () => {
    const { shop, id } = t;
    shop.route = (order) => reserve(order).then(() => Promise.reject(declined()));
    await shop.abandon(id, 'undo stock');
    shop.route = () => step('stock', () => {});
    expect(refusal(await shop.order(id))).toEqual([500, 'idempotency_steps_changed']);
    expect(await shop.state(id)).toBe('unfinished');
  });

  test("a route that catches its method's final failure keeps its answer, and the undos run", async () => {
    const { shop, id } = t;
    shop.route = (order, checkout) => checkout(order).catch(() => shop.write('noted', order));
    shop.at = (part) => (part === 'charge' ? Promise.reject(declined()) : undefined);
    expect(await shop.order(id)).toMatchObject({ status: 201, json: { part: 'noted' } });
    await t.expectRows(['order', 'stock', 'noted', 'undo stock', 'undo order']);
  });

  test('duplicates wait for the undos, and the handler runs once', async () => {
    const { shop, id } = t;
    const held = gate();
    shop.at = (part) => (t.parts.push(part), part === 'undo stock' && held.pass());
    const first = shop.order(id, 402);
    await held.reached;
    const others = [1, 2, 3].map(() => shop.order(id, 402));
    expect(await shop.idempotency.find(addressOf(id))).toMatchObject({
      state: 'in_flight',
      isUndoing: true,
    });
    held.open();
    expect(await Promise.all([first, ...others])).toMatchObject(Array(4).fill(DECLINED));
    expect(t.parts).toEqual([...PAID, 'undo stock', 'undo order']);
  });

  test("an undo's afterCommit() runs, and a step inside an undo is refused", async () => {
    const { shop, id } = t;
    shop.at = (part) => part === 'undo order' && step('more', () => {}).catch(() => {});
    expect(refusal(await shop.order(id, 402))).toEqual([500, 'idempotency_misuse']);
    shop.at = (part) => shop.idempotency.afterCommit(() => t.parts.push(part));
    expect(await shop.order(id, 402)).toMatchObject(DECLINED);
    expect(await until(() => t.parts.length && t.parts)).toEqual(['undo order']);
  });

  (t.isSerializable ? test.skip : test)('an undo can take a lock', async () => {
    t.shop.at = (part) => part === 'undo stock' && t.shop.idempotency.lock('stock');
    expect(await t.shop.order(t.id, 402)).toMatchObject(DECLINED);
    await t.expectRows(UNDONE);
  });

  test('run() stores the failure of an operation that was undone, and no other', async () => {
    const { shop, id } = t;
    const run = (key, work) =>
      shop.idempotency
        .run({ consumer: 'jobs', key }, work)
        .catch((error) => [error.status, error.response]);
    const work = () => reserve({ id }).then(() => Promise.reject(declined()));
    shop.at = failOnceAt('undo stock');
    expect((await run(id, work))[0]).toBe(503);
    shop.at = (part) => void t.parts.push(part);
    const failure = [402, { reason: 'declined' }];
    expect([await run(id, work), await run(id, work), t.parts]).toEqual([
      failure,
      failure,
      ['undo stock'],
    ]);
    await t.expectRows(['stock', 'undo stock']);

    await run(`${id} b`, () => step('a', () => {}).then(() => Promise.reject(declined())));
    expect(await shop.idempotency.unfinished()).toMatchObject([{ key: `${id} b` }]);
  });
}
