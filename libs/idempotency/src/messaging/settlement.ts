import { setTimeout as sleep } from 'node:timers/promises';
import { contained } from '../core/log.js';
import { deliveryOf } from './brokers.js';
import type { Consumer } from './consumer.js';
import { type Delivery, type Verdict, VERDICTS } from './delivery.js';

/** RabbitMQ redelivers at once, so a failing message would otherwise spin. */
const REQUEUE_PAUSE_MS = 500;

const settlements = new WeakMap<object, Settlement>();

/** Answers the broker once for a delivery, after every consumer of it has committed or failed. */
export class Settlement {
  private readonly verdicts: Verdict[] = [];
  private handlerRan = false;

  private constructor(
    readonly delivery: Delivery,
    private readonly consumers: number,
  ) {}

  /** Nest hands the same context to every handler of one message. */
  static of(context: object, consumer: Consumer): Settlement {
    let settlement = settlements.get(context);
    if (!settlement) {
      const delivery = deliveryOf(context);
      const receivers = consumer.receivers(delivery.pattern ?? '', delivery.transport ?? -1);
      settlement = new Settlement(delivery, receivers.filter(({ options }) => options).length);
      settlements.set(context, settlement);
    }
    return settlement;
  }

  async report(verdict: Verdict, handlerRan: boolean): Promise<void> {
    this.handlerRan ||= handlerRan;
    if (this.verdicts.push(verdict) !== this.consumers || !this.delivery.settle) return;
    const worst = VERDICTS.findLast((candidate) => this.verdicts.includes(candidate))!;
    if (worst === 'again' && this.delivery.hasDeadLetterPath) await sleep(REQUEUE_PAUSE_MS);
    // If this fails the broker delivers again, and that delivery is a duplicate like any other.
    await contained('Answering the broker', () => this.delivery.settle!(worst, this.handlerRan));
  }
}
