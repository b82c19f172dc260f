import { Body, Controller, Post } from '@nestjs/common';
import { type ClientProxy, EventPattern, Payload } from '@nestjs/microservices';
import { Idempotent } from 'nestjs-idempotency-keys';
import { lastValueFrom } from 'rxjs';
import { Column, DataSource, Entity, PrimaryGeneratedColumn } from 'typeorm';
import { Invoice, type OrderPaid } from './consumers.js';

@Entity()
export class Payment {
  @PrimaryGeneratedColumn() id!: number;
  @Column('int') amount!: number;
}

@Entity()
export class Outbox {
  @PrimaryGeneratedColumn('uuid') id!: string;
  @Column('json') event!: OrderPaid;
}

export async function relay(dataSource: DataSource, client: ClientProxy): Promise<void> {
  for (const row of await dataSource.manager.find(Outbox, { take: 100 })) {
    await lastValueFrom(client.emit('order.paid', row));
    // A crash here, or a second relay, sends the row again.
    await dataSource.manager.delete(Outbox, row.id);
  }
}

@Controller()
export class OrdersController {
  constructor(private readonly dataSource: DataSource) {}

  @Post('payments')
  @Idempotent()
  async pay(@Body() event: OrderPaid): Promise<Payment> {
    await this.dataSource.manager.save(Outbox, { event });
    return this.dataSource.manager.save(Payment, { amount: event.amount });
  }

  @EventPattern('order.paid')
  @Idempotent({ consumer: 'invoicing', key: (context) => context.getArgByIndex<Outbox>(0).id })
  async invoice(@Payload() { event }: Outbox): Promise<void> {
    await this.dataSource.manager.save(Invoice, event);
  }
}
