import { setTimeout as sleep } from 'node:timers/promises';
import { payment } from '../../apps/demo/src/tries.js';
import type { Fleet } from './fleet.js';
import { Journal } from './journal.js';
import { settlement, type Operation } from './operation.js';
import { seededRandom, type Random } from './random.js';
import { RetryingClient } from './retrying-client.js';
import { Tally } from './tally.js';

const CLIENTS = 48;

// Each is one order in fifty. With no key, every try of the flaky card would be a first try.
const RARE_CARDS = {
  on: ['tok_declined', 'tok_flaky', 'tok_webhook_first'],
  off: ['tok_declined'],
};

// These first orders are charged and left, so that even a short run has some to resume.
const ALWAYS_ABANDONED = 4;

/** Clients that pay, refund, settle and tip orders, which the seed decides. */
export class Workload {
  readonly journal = new Journal();
  readonly kinds = new Tally();
  /** Operations whose client left for good after one failed try. */
  readonly abandoned: Operation[] = [];
  readonly client: RetryingClient;
  private nextOrder = 0;
  private stopped = false;

  constructor(
    readonly fleet: Fleet,
    private readonly seed: number,
    private readonly protection: 'on' | 'off' = 'on',
    private readonly tipsPerOrder = 1,
  ) {
    this.client = new RetryingClient(fleet.samples.map(({ origin }) => origin));
  }

  /** How many operations have their answer. */
  get count(): number {
    return this.journal.length;
  }

  /** Keeps the clients busy while `script` runs, then lets them finish what they began. */
  async runDuring(script: () => Promise<void>): Promise<void> {
    const stop = () => (this.stopped = true);
    const clients = inParallel(async () => {
      while (!this.stopped) await this.order();
    });
    const ends = await Promise.allSettled([clients.finally(stop), script().finally(stop)]);
    for (const end of ends) if (end.status === 'rejected') throw end.reason;
  }

  async reached(count: number): Promise<void> {
    while (this.count < count) {
      if (this.stopped) throw new Error('The clients have stopped');
      await sleep(20);
    }
  }

  /** One more client, whose payment holds its key for a second. It tries `origin` first. */
  async paySlowly(origin: string): Promise<void> {
    const index = this.nextOrder++;
    const operation = this.payment(index, 100, 'tok_slow');
    await this.client.sendWithoutHangingUp(operation, seededRandom(this.seed, index), origin);
    this.note(operation);
  }

  async askForAbandoned(): Promise<void> {
    await this.sendAgain(this.abandoned);
    for (const operation of this.abandoned.splice(0)) this.note(operation);
  }

  async sendAgain(operations: Operation[]): Promise<void> {
    const pending = operations.values();
    await inParallel(async () => {
      for (const next of pending) await this.client.send(next, seededRandom(this.seed, next.key));
    });
  }

  stop(): void {
    this.journal.remove();
  }

  private async order(): Promise<void> {
    const index = this.nextOrder++;
    const random = seededRandom(this.seed, index);
    const amount = 100 + random(100_000);
    const card = RARE_CARDS[this.protection][random(50)] ?? 'tok_approved';
    const refunds = random(20) === 0;
    // The processor repeats an event that came early, in case that delivery failed.
    const settles = random(5) === 0 || card === 'tok_webhook_first';

    if (this.protection === 'on' && index < ALWAYS_ABANDONED) {
      return this.perform(this.payment(index, amount, 'tok_flaky'), random, true);
    }
    const paying = this.payment(index, amount, card);
    const mayLeave = this.protection === 'on' && card !== 'tok_webhook_first';
    const perform = (operation: Operation) => {
      const own = seededRandom(this.seed, index, operation.key);
      return this.perform(operation, own, mayLeave && own(10) === 0);
    };
    await perform(paying);
    if (paying.answers[0]?.status !== 201 || this.protection === 'off') return;

    const { reference, call } = paying;
    const { id, chargeId } = JSON.parse(paying.answers[0].text);
    const send = (kind: Operation['kind'], key: string, path: string, body: object) =>
      perform({ kind, reference, key, call: { ...call, key, path, body }, answers: [] });
    // Two refunds of 60% race: only one fits.
    const refund = (name: string) =>
      send('refund', `${paying.key}-refund-${name}`, `/payments/${id}/refunds`, {
        amount: Math.ceil(amount * 0.6),
      });
    const settle = (key: string) =>
      perform({ kind: 'settlement', reference, key, call: settlement(key, chargeId), answers: [] });
    await Promise.all([
      ...(refunds ? ['a', 'b'].map(refund) : []),
      settles && settle(`event-${index}`),
    ]);

    for (let tip = 1; tip <= this.tipsPerOrder; tip++) {
      await send('tip', `${paying.key}-tip-${tip}`, '/tips', { reference, amount: tip });
    }
  }

  private payment(index: number, amount: number, card: string): Operation {
    const { apiKeys } = this.fleet;
    // Merchants use the same keys, which must never meet.
    const key = `key-${Math.floor(index / apiKeys.length)}`;
    const reference = `order-${index}`;
    const call = {
      ...payment(key, { amount, card, reference }),
      path: this.protection === 'on' ? '/payments' : '/unprotected/payments',
      apiKey: apiKeys[index % apiKeys.length],
    };
    return { kind: 'payment', reference, key, call, answers: [] };
  }

  private async perform(operation: Operation, random: Random, isImpatient: boolean): Promise<void> {
    if (isImpatient) await this.client.tryOnce(operation, random);
    else {
      const copies = Array.from({ length: random(10) === 0 ? 2 : 1 });
      await Promise.all(copies.map(() => this.client.send(operation, random)));
    }
    if (operation.answers.length > 0) this.note(operation);
    else this.abandoned.push(operation);
  }

  private note(operation: Operation): void {
    this.kinds.add(operation.kind);
    this.journal.add(operation);
  }
}

function inParallel(client: () => Promise<void>): Promise<unknown> {
  return Promise.all(Array.from({ length: CLIENTS }, client));
}
