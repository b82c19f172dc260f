// What 0.2.0 cannot read, it must refuse. Its /steps route has the same steps as the one here.
import { Body, Controller, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency-keys';
import { SAME_HOST, startReleased } from '../support/released.js';
import { refusal } from './checkout.js';
import { addressOf, declined, startShop } from './shop.js';

const down = () => Promise.reject(new Error('No answer'));

describe.each([
  ['in the clear', undefined],
  ['sealed', { encryption: { keys: [Buffer.alloc(32, 1).toString('base64')] } }],
])('beside 0.2.0, %s', (_, options) => {
  let shop, released, handler;

  @Controller()
  class Requests {
    @Post('steps')
    @Idempotent()
    steps(@Body() body) {
      return handler(body);
    }
  }

  beforeAll(async () => {
    shop = await startShop({ controllers: [Requests], options });
    released = await startReleased({ database: shop.database, options });
  }, 120_000);
  afterAll(() => Promise.all([shop.close(), released?.stop()]));

  const steps = (charge, undo?) => async () => {
    await shop.idempotency.step('order', () => 7, { undo });
    return shop.idempotency.step('charge', charge);
  };
  const resumable = (charge) => () => ((shop.method = steps(charge)), shop.service.checkout('a'));
  const post = (app, key) => app.post('/steps', { key, body: {}, headers: SAME_HOST });
  const stored = (key) =>
    shop.sql('SELECT position, name, result FROM idempotency_steps WHERE key = $1 ORDER BY 1', [
      key,
    ]);

  async function expectRefusal(send) {
    const before = await released.state();
    expect(refusal(await send())).toEqual([503, 'idempotency_unavailable']);
    expect(await released.state()).toEqual(before);
  }

  test('it finishes a plain operation, even one whose step has an undo', async () => {
    handler = steps(down, () => {});
    await post(shop, 'plain');
    expect((await post(released, 'plain')).status).toBe(201);
  });

  test('it refuses an operation that is going backward, and then replays its failure', async () => {
    handler = steps(() => Promise.reject(declined()), down);
    await post(shop, 'backward');
    await expectRefusal(() => post(released, 'backward'));
    const [, turn, undo] = await stored('backward');
    expect(undo).toEqual({ position: 2, name: 'undo order', result: null });
    if (!options) {
      expect(
        turn.result
          .toString()
          .replace(/,"etag":.*?"}/, '}')
          .replace(/[0-9a-f]{64}/, '…'),
      ).toBe(
        'N\x01{"status":402,"headers":{"content-type":"application/json; charset=utf-8"},"hash":"…"}\n{"reason":"declined"}',
      );
    }
    handler = steps(down, () => {});
    await post(shop, 'backward');
    expect(await post(released, 'backward')).toMatchObject({ status: 402, replayed: true });
  });

  test('it refuses an operation that is resumable, and one that is resumed', async () => {
    handler = resumable(down);
    await post(shop, 'forward');
    await expectRefusal(() => post(released, 'forward'));
    const [call] = await stored('forward');
    expect(call).toMatchObject({ position: -1, name: 'checkout' });
    if (!options) {
      expect(call.result.toString()).toBe(
        'N\x01{"name":"checkout","limits":{"ttlMs":86400000,"waitMs":5000,"timeoutMs":60000,"maxResponseBytes":10485760},"settings":[]}\n["a"]',
      );
    }
    shop.method = steps(() => 'paid');
    await shop.idempotency.resume(addressOf('forward'));
    await expectRefusal(() => post(released, 'forward'));
    expect((await post(shop, 'forward')).text).toBe('paid');
    expect(await post(released, 'forward')).toMatchObject({ text: 'paid', replayed: true });
  });

  test("it takes neither a stored failure nor a settled answer for run()'s result", async () => {
    const run = (key, work) =>
      shop.idempotency.run({ consumer: 'ledger', key }, work).catch(() => {});
    await run(
      'undone',
      steps(
        () => Promise.reject(declined()),
        () => {},
      ),
    );
    await run('settled', steps(down));
    await shop.idempotency.settle({ consumer: 'ledger', key: 'settled' }, () => ({
      status: 200,
      body: 1,
    }));
    for (const key of ['undone', 'settled'])
      await expectRefusal(() => released.post('/result', { body: { key } }));
  });

  test('an operation that it began is undone here, and can be settled', async () => {
    for (const key of ['old 1', 'old 2'])
      await released.post('/steps', { key, body: {}, headers: { 'x-fail': '1' } });
    const undone = [];
    handler = steps(
      () => Promise.reject(declined()),
      () => undone.push('order'),
    );
    await shop.idempotency.settle(addressOf('old 2'), () => ({ status: 410 }));
    expect([
      (await post(shop, 'old 1')).status,
      (await post(shop, 'old 2')).status,
      undone,
    ]).toEqual([402, 410, ['order']]);
  });
});
