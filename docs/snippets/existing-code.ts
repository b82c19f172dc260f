import { AsyncResource } from 'node:async_hooks';
import { ConflictException, ForbiddenException } from '@nestjs/common';
import type { CommandBus, EventBus } from '@nestjs/cqrs';
import type { IdempotencyService } from 'nestjs-idempotency-keys';
import type { DataSource, Repository } from 'typeorm';

interface Order {
  id: number;
  amount: number;
}

declare const idempotency: IdempotencyService;
declare const dataSource: DataSource;
declare const orders: Repository<Order>;
declare const attempts: Repository<{ orderId: number }>;
declare const wallets: Repository<{ id: string; balance: number }>;
declare const queue: { add(name: string, data: object): Promise<void> };
declare const mutex: { runExclusive<T>(task: () => Promise<T>): Promise<T> };
declare const limit: <T>(task: () => Promise<T>) => Promise<T>;

export async function recordAndRefuse(orderId: number): Promise<never> {
  await idempotency.outsideTransaction(() => attempts.save({ orderId }));
  throw new ForbiddenException();
}

export async function saveAndShip(dto: Order): Promise<void> {
  const order = await orders.save(dto);
  idempotency.afterCommit(() => queue.add('ship', { orderId: order.id }));
}

export class PlaceOrder {
  constructor(readonly amount: number) {}
}

export class OrderPlaced {
  constructor(readonly orderId: number) {}
}

export async function placeOrder(
  amount: number,
  idempotency: IdempotencyService,
  commandBus: CommandBus,
  eventBus: EventBus,
): Promise<void> {
  const order = await commandBus.execute<PlaceOrder, Order>(new PlaceOrder(amount));
  idempotency.afterCommit(() => eventBus.publish(new OrderPlaced(order.id)));
}

export async function debit(id: string, amount: number): Promise<void> {
  await idempotency.lock(`wallet ${id}`);
  const wallet = await wallets.findOneByOrFail({ id });
  if (wallet.balance < amount) throw new ConflictException();
  await wallets.decrement({ id }, 'balance', amount);
}

export async function debitInTurn(id: string, amount: number): Promise<void> {
  await mutex.runExclusive(() => idempotency.step('debit', () => debit(id, amount)));
}

export async function saveInTurn(dto: Order): Promise<void> {
  await limit(AsyncResource.bind(() => orders.save(dto)));
}

export async function chooseTenant(schema: string): Promise<void> {
  await dataSource.query("SELECT set_config('search_path', $1, true)", [schema]);
}
