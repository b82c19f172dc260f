import {
  Injectable,
  Logger,
  type OnApplicationBootstrap,
  type OnModuleDestroy,
} from '@nestjs/common';
import {
  IdempotencyService,
  type Settlement,
  type UnfinishedOperation,
} from 'nestjs-idempotency-keys';
import { exhaustMap, interval, type Subscription } from 'rxjs';
import { Config } from '../config.js';
import { PaymentsService, type Order } from '../payments/payments.service.js';
import { CANCELED } from '../processor/processor.types.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import { RefundsService, type Reservation } from '../refunds/refunds.service.js';

/** Settles what cannot be resumed: operations that have expired, or that an earlier version began. */
@Injectable()
export class Reconciler implements OnApplicationBootstrap, OnModuleDestroy {
  private readonly logger = new Logger(Reconciler.name);
  private schedule?: Subscription;

  constructor(
    private readonly config: Config,
    private readonly idempotency: IdempotencyService,
    private readonly payments: PaymentsService,
    private readonly refunds: RefundsService,
    private readonly processor: SimulatedProcessor,
  ) {}

  onApplicationBootstrap(): void {
    this.schedule = interval(this.config.resumeAfterMs)
      .pipe(exhaustMap(() => this.reconcile().catch(this.report)))
      .subscribe();
  }

  onModuleDestroy(): void {
    this.schedule?.unsubscribe();
  }

  private async reconcile(): Promise<void> {
    const olderThanMs = this.config.resumeAfterMs;
    let after: UnfinishedOperation | undefined;
    do {
      const page = await this.idempotency.unfinished({ olderThanMs, after });
      for (const operation of page) {
        if (this.schedule?.closed) return;
        if (operation.resumable && operation.expiresAt > new Date()) continue;
        await this.idempotency.settle(operation, this.settle).catch(this.report);
      }
      after = page.at(-1);
    } while (after);
  }

  /** It holds the key's lock, and its writes commit with the answer that a late retry gets. */
  private readonly settle = async ({ steps }: UnfinishedOperation): Promise<Settlement> => {
    const [first, call] = steps;
    if (!first.finishedAt) return { status: 402, body: { status: CANCELED.status } };
    const verdict = call ? await this.processor.findOrVoid(call.key) : CANCELED;
    const body =
      first.name === 'order'
        ? await this.payments.record(first.result as Order, verdict)
        : await this.refunds.record(first.result as Reservation, verdict);
    return { status: verdict.status === 'succeeded' ? 201 : 402, body };
  };

  private readonly report = (error: unknown): void => {
    this.logger.error(`Could not reconcile, and will try again: ${String(error)}`);
  };
}
