import type { IdempotencyService } from 'nestjs-idempotency-keys';
import type { Repository } from 'typeorm';

interface Order {
  id: number;
  amount: number;
}

declare const orders: Repository<Order>;
declare const customers: Repository<{ id: number; email: string }>;
declare function isUniqueViolation(error: unknown): boolean;

export async function importOrder(idempotency: IdempotencyService, order: Order): Promise<string> {
  const { result, replayed } = await idempotency.run(
    { clientId: 'partner-7', key: order.id, payload: order },
    () => orders.save(order),
  );
  return `${result.id} ${replayed ? 'was there already' : 'is new'}`;
}

export async function customerOf(email: string): Promise<{ id: number }> {
  try {
    return await customers.save({ email });
  } catch (error) {
    if (!isUniqueViolation(error)) throw error;
    return customers.findOneByOrFail({ email });
  }
}
