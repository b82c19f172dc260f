import { Body, Controller, type OnModuleInit, Post } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency-keys';
import { Column, DataSource, Entity, PrimaryGeneratedColumn } from 'typeorm';
import { Invoice, type OrderPaid } from './consumers.js';
import { JobQueue } from './job-queue.js';

@Entity()
export class Payment {
  @PrimaryGeneratedColumn() id!: number;
  @Column('int') amount!: number;
}

@Controller()
export class PaymentsController implements OnModuleInit {
  constructor(
    private readonly dataSource: DataSource,
    private readonly jobs: JobQueue,
  ) {}

  @Post('payments')
  @Idempotent()
  async pay(@Body() { orderId, amount }: OrderPaid): Promise<Payment> {
    const payment = await this.dataSource.manager.save(Payment, { amount });
    await this.jobs.add('invoices', { orderId, amount });
    return payment;
  }

  async onModuleInit(): Promise<void> {
    await this.jobs.work<OrderPaid>('invoices', async (order) => {
      await this.dataSource.manager.insert(Invoice, order);
    });
  }
}
