import { Body, type CallHandler, Controller, ForbiddenException, Post } from '@nestjs/common';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { catchError, type Observable } from 'rxjs';
import type { Repository } from 'typeorm';

interface Order {
  id: number;
  cardId: number;
  amount: number;
  chargeId?: string;
}

declare const orders: Repository<Order>;
declare const cards: Repository<{ id: number; wrongPins: number }>;
declare const customers: Repository<{ id: number; email: string }>;
declare const audit: Repository<{ reason: string }>;
declare function isUniqueViolation(error: unknown): boolean;
declare const processor: { charge(amount: number, key: string): Promise<string> };
declare const mailer: { sendReceipt(order: Order): Promise<void> };
declare function pinIsRight(order: Order): boolean;

@Controller('orders')
export class OrdersController {
  constructor(private readonly idempotency: IdempotencyService) {}

  @Post()
  @Idempotent()
  async pay(@Body() order: Order): Promise<Order> {
    if (!pinIsRight(order)) {
      await this.idempotency.outsideTransaction(() =>
        cards.increment({ id: order.cardId }, 'wrongPins', 1),
      );
      throw new ForbiddenException();
    }
    const chargeId = await processor.charge(order.amount, this.idempotency.deriveKey('charge'));
    const paid = await orders.save({ ...order, chargeId });
    this.idempotency.afterCommit(() => mailer.sendReceipt(paid));
    return paid;
  }
}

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

export function audited(next: CallHandler): Observable<unknown> {
  return next.handle().pipe(
    catchError(async (error: Error) => {
      await audit.save({ reason: error.message });
      throw error;
    }),
  );
}
