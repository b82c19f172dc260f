import {
  Inject,
  Injectable,
  type OnApplicationBootstrap,
  type OnModuleDestroy,
} from '@nestjs/common';
import { CronJob } from 'cron';
import { contained } from '../core/log.js';
import { type IdempotencyModuleOptions, MODULE_OPTIONS } from '../core/options.js';
import { IdempotencyService } from './idempotency.service.js';

const EVERY_TEN_MINUTES = '*/10 * * * *';

/** Uses `cron` directly: a second `ScheduleModule.forRoot()` can make an app's jobs fire twice. */
@Injectable()
export class IdempotencyPruner implements OnApplicationBootstrap, OnModuleDestroy {
  private job?: CronJob;

  constructor(
    @Inject(MODULE_OPTIONS) private readonly options: IdempotencyModuleOptions,
    @Inject(IdempotencyService) private readonly idempotency: IdempotencyService,
  ) {}

  onApplicationBootstrap(): void {
    const { prune = EVERY_TEN_MINUTES } = this.options;
    if (prune === false) return;
    this.job ??= CronJob.from({
      cronTime: prune,
      onTick: () => contained('Pruning', () => this.idempotency.prune()),
      start: true,
      waitForCompletion: true,
      unrefTimeout: true,
    });
  }

  /** A run in progress stops after its batch, when the engine drains. */
  onModuleDestroy(): void {
    void this.job?.stop();
  }
}
