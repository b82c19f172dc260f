import type { JsMsg } from '@nats-io/jetstream';
import { Processor, WorkerHost } from '@nestjs/bullmq';
import { InjectRepository } from '@nestjs/typeorm';
import type { Job } from 'bullmq';
import { IdempotencyException, IdempotencyService, jobKey } from 'nestjs-idempotency-keys';
import { Repository } from 'typeorm';
import { Invoice, type OrderPaid } from './consumers.js';

@Processor('invoices')
export class InvoicesProcessor extends WorkerHost {
  constructor(
    private readonly idempotency: IdempotencyService,
    @InjectRepository(Invoice) private readonly invoices: Repository<Invoice>,
  ) {
    super();
  }

  async process(job: Job<OrderPaid>): Promise<Invoice> {
    const { result } = await this.idempotency.run(jobKey(job), () => this.invoices.save(job.data));
    return result;
  }
}

export async function consumeFromJetStream(
  idempotency: IdempotencyService,
  message: JsMsg,
  work: () => Promise<unknown>,
): Promise<void> {
  const key = message.headers?.get('Nats-Msg-Id') ?? '';
  try {
    await idempotency.run({ consumer: 'invoicing', key, payload: message.data }, work);
    message.ack();
  } catch (error) {
    const isHopeless = error instanceof IdempotencyException && !error.retryable;
    if (isHopeless && error.getStatus() < 500) message.term();
    else message.nak(500);
  }
}
