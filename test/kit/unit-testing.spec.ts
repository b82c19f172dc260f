import 'reflect-metadata';
import { Test } from '@nestjs/testing';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import * as recipe from '../../docs/snippets/unit-test.js';

test.each(['testController', 'testService'])('the recipe %s holds', async (name) => {
  await expect(recipe[name]()).resolves.toBeUndefined();
});

describe('with MemoryStore', () => {
  let module, idempotency;
  const address = { clientId: 'alice', key: 'k' };
  beforeEach(async () => {
    module = await Test.createTestingModule({
      imports: [IdempotencyModule.forRoot({ store: new MemoryStore() })],
      controllers: [recipe.CheckoutController],
      providers: [recipe.CheckoutService],
    }).compile();
    idempotency = module.get(IdempotencyService);
  });
  afterEach(() => module.close());

  test('a decorated method runs once under run()', async () => {
    const pay = () => idempotency.run(address, () => module.get(recipe.CheckoutController).pay(5));
    const [first, second] = await Promise.all([pay(), pay()]);
    expect(second).toEqual({ result: first.result, replayed: true });
    expect(module.get(recipe.CheckoutService).receipts).toEqual([5]);
  });

  test('a failure drops afterCommit callbacks, and its retry derives the same key', async () => {
    const checkout = module.get(recipe.CheckoutService);
    const fail = () => Promise.reject(checkout.pay(1));
    const failed = await idempotency.run(address, fail).catch((thrown) => thrown);
    expect((await idempotency.run(address, () => checkout.pay(2))).result).toEqual(failed);
    expect(checkout.receipts).toEqual([2]);
  });

  test('outsideTransaction() runs its work', async () => {
    const { result } = await idempotency.run(address, () =>
      idempotency.outsideTransaction(() => 7),
    );
    expect(result).toBe(7);
  });
});
