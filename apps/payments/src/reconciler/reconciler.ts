import {
  Injectable,
  Logger,
  type OnApplicationBootstrap,
  type OnModuleDestroy,
} from '@nestjs/common';
import { IdempotencyService, type UnfinishedOperation } from 'nestjs-idempotency-keys';
import { exhaustMap, interval, type Subscription } from 'rxjs';
import { Config } from '../config.js';
import { PaymentsService, type Order } from '../payments/payments.service.js';
import { CANCELED } from '../processor/processor.types.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import { RefundsService, type Reservation } from '../refunds/refunds.service.js';

const LONGEST_PAUSE_MS = 60_000;

/** Brings the books up to date for payments and refunds whose client never came back. */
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
    const { reconcileAfterMs } = this.config;
    this.schedule = interval(Math.min(reconcileAfterMs, LONGEST_PAUSE_MS))
      .pipe(exhaustMap(() => this.reconcile(reconcileAfterMs).catch(this.report)))
      .subscribe();
  }

  onModuleDestroy(): void {
    this.schedule?.unsubscribe();
  }

  /** Safe beside a retry of the same operation, and beside the reconcilers of other instances. */
  async reconcile(olderThanMs: number): Promise<void> {
    for (const operation of await this.allUnfinished(olderThanMs)) {
      if (this.schedule?.closed) return;
      await this.resolve(operation).catch(this.report);
    }
  }

  /** Resolved operations stay listed until they expire, and must not hide the newer ones. */
  async allUnfinished(olderThanMs: number): Promise<UnfinishedOperation[]> {
    const all: UnfinishedOperation[] = [];
    for (;;) {
      const page = await this.idempotency.unfinished({ olderThanMs, after: all.at(-1) });
      if (page.length === 0) return all;
      all.push(...page);
    }
  }

  private async resolve(operation: UnfinishedOperation): Promise<void> {
    const [first, call] = operation.steps;
    // No retry starts after the expiry, and the last one that did is over a timeout later.
    const isOver = Date.now() > operation.expiresAt.getTime() + this.config.requestTimeoutMs;

    // With no call begun there is no key to void, so only the expiry rules out a late call.
    if (first?.finishedAt && (call || isOver)) {
      // run() gives the writes one transaction, and skips what an earlier round has resolved.
      await this.idempotency.run({ consumer: 'reconciler', key: first.key }, async () => {
        const verdict = call ? await this.processor.findOrVoid(call.key) : CANCELED;
        if (first.name === 'order') await this.payments.record(first.result as Order, verdict);
        else await this.refunds.record(first.result as Reservation, verdict);
      });
    }
    // Not sooner: a late retry of a forgotten key would be a new payment.
    if (isOver) await this.idempotency.forget(operation);
  }

  private readonly report = (error: unknown): void => {
    this.logger.error(`Could not reconcile, and will try again: ${String(error)}`);
  };
}
