import { Controller, type INestApplication } from '@nestjs/common';
import {
  type ClientProxy,
  EventPattern,
  Payload,
  RmqRecordBuilder,
  Transport,
} from '@nestjs/microservices';
import { InjectRepository } from '@nestjs/typeorm';
import { Idempotent } from 'nestjs-idempotency-keys';
import { Column, Entity, PrimaryGeneratedColumn, Repository } from 'typeorm';

export interface OrderPaid {
  orderId: string;
  amount: number;
}

@Entity()
export class Invoice {
  @PrimaryGeneratedColumn() id!: number;
  @Column('text') orderId!: string;
  @Column('int') amount!: number;
}

@Controller()
export class InvoicesConsumer {
  constructor(@InjectRepository(Invoice) private readonly invoices: Repository<Invoice>) {}

  @EventPattern('order.paid')
  @Idempotent({ consumer: 'invoicing' })
  async onOrderPaid(@Payload() { orderId, amount }: OrderPaid): Promise<void> {
    await this.invoices.save({ orderId, amount });
  }
}

export function connectRabbitMq(app: INestApplication, url: string): void {
  app.connectMicroservice({
    transport: Transport.RMQ,
    options: {
      urls: [url],
      queue: 'invoicing',
      noAck: false,
      prefetchCount: 10,
      queueOptions: { deadLetterExchange: 'dead-letters' },
    },
  });
}

export function emitWithId(client: ClientProxy, messageId: string, event: OrderPaid): void {
  client.emit('order.paid', new RmqRecordBuilder(event).setOptions({ messageId }).build());
}
