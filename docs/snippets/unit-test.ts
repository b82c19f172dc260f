import assert from 'node:assert/strict';
import { Body, Controller, Injectable, Post } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { IdempotencyModule, IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';

@Injectable()
export class CheckoutService {
  readonly receipts: number[] = [];

  constructor(private readonly idempotency: IdempotencyService) {}

  pay(amount: number): { processorKey: string } {
    this.idempotency.afterCommit(() => this.receipts.push(amount));
    return { processorKey: this.idempotency.deriveKey('charge') };
  }
}

@Controller('checkout')
export class CheckoutController {
  constructor(private readonly checkout: CheckoutService) {}

  @Post()
  @Idempotent()
  pay(@Body('amount') amount: number): { processorKey: string } {
    return this.checkout.pay(amount);
  }
}

export async function testController(): Promise<void> {
  const module = await Test.createTestingModule({
    controllers: [CheckoutController],
    providers: [{ provide: CheckoutService, useValue: { pay: () => ({ processorKey: 'k' }) } }],
  }).compile();

  assert.deepEqual(module.get(CheckoutController).pay(500), { processorKey: 'k' });
}

export async function testService(): Promise<void> {
  const module = await Test.createTestingModule({
    imports: [IdempotencyModule.forRoot({ store: new MemoryStore() })],
    providers: [CheckoutService],
  }).compile();
  const checkout = module.get(CheckoutService);

  const { result } = await module
    .get(IdempotencyService)
    .run({ clientId: 'alice', key: 'order-1' }, () => checkout.pay(500));
  await module.close(); // waits for afterCommit callbacks

  assert.match(result.processorKey, /^[0-9a-f]{64}$/);
  assert.deepEqual(checkout.receipts, [500]);
}
