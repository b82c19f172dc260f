import { AsyncResource } from 'node:async_hooks';
import { ConflictException, ForbiddenException, NotFoundException } from '@nestjs/common';
import type { IdempotencyService } from 'nestjs-idempotency-keys';
import type { DataSource, Repository } from 'typeorm';

interface Order {
  id: number;
  ownerId: string;
  amount: number;
}

declare const idempotency: IdempotencyService;
declare const dataSource: DataSource;
declare const orders: Repository<Order>;
declare const attempts: Repository<{ orderId: number }>;
declare const wallets: Repository<{ id: string; balance: number }>;
declare const queue: { add(name: string, data: object): Promise<void> };
declare const processor: { charge(order: Order, key: string): Promise<string> };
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

export async function saveAndCharge(dto: Order): Promise<void> {
  const order = await idempotency.step('order', () => orders.save(dto));
  await idempotency.step('charge', ({ key }) => processor.charge(order, key));
}

export async function stamp(id: number): Promise<void> {
  await dataSource.query('UPDATE orders SET paid_at = clock_timestamp() WHERE id = $1', [id]);
}

export async function debit(id: string, amount: number): Promise<void> {
  await dataSource.transaction(async (manager) => {
    const locked = manager.withRepository(wallets);
    const wallet = await locked.findOneOrFail({
      where: { id },
      lock: { mode: 'pessimistic_write' },
    });
    if (wallet.balance < amount) throw new ConflictException();
    await locked.decrement({ id }, 'balance', amount);
  });
}

export async function debitInTurn(id: string, amount: number): Promise<void> {
  await mutex.runExclusive(() => idempotency.step('debit', () => debit(id, amount)));
}

export async function saveInTurn(dto: Order): Promise<void> {
  await limit(AsyncResource.bind(() => orders.save(dto)));
}

export async function mayDelete(id: number, userId: string): Promise<boolean> {
  const order = await orders.findOne({ where: { id }, withDeleted: true });
  if (!order) throw new NotFoundException();
  return order.ownerId === userId;
}

export async function chooseTenant(schema: string): Promise<void> {
  await dataSource.query("SELECT set_config('search_path', $1, true)", [schema]);
}
