import { setTimeout as sleep } from 'node:timers/promises';
import type { Answer, Call } from '../../apps/demo/src/api-client.js';
import { payment } from '../../apps/demo/src/tries.js';
import { sign, SIGNATURE_HEADER } from '../../apps/payments/src/webhooks/signature.js';
import { WEBHOOK_SECRET, type Fleet } from './fleet.js';
import { seededRandom, type Random } from './random.js';
import { RetryingClient } from './retrying-client.js';

const CLIENTS = 24;

// With no key, every try of the flaky card is a first try, and its client would never finish.
const RARE_CARDS = { on: ['tok_declined', 'tok_flaky'], off: ['tok_declined'] };

/** One thing that a client wants done once, and every final answer it got. */
export interface Operation {
  kind: 'payment' | 'refund' | 'settlement';
  /** The reference of the payment that it makes or changes. */
  reference: string;
  makeCall: () => Call;
  answers: Answer[];
}

/** Clients that pay, refund and settle orders, which the seed decides. */
export class Workload {
  readonly operations: Operation[] = [];
  readonly client: RetryingClient;
  private nextOrder = 0;
  private stopped = false;

  constructor(
    private readonly fleet: Fleet,
    private readonly seed: number,
    private readonly protection: 'on' | 'off' = 'on',
  ) {
    this.client = new RetryingClient(fleet.samples.map(({ origin }) => origin));
  }

  /** Keeps the clients busy while `script` runs, then lets them finish what they began. */
  async runDuring(script: () => Promise<void>): Promise<void> {
    const stop = () => (this.stopped = true);
    const clients = inParallel(async () => {
      while (!this.stopped) await this.order(this.nextOrder++);
    });
    const ends = await Promise.allSettled([clients.finally(stop), script().finally(stop)]);
    for (const end of ends) if (end.status === 'rejected') throw end.reason;
  }

  /** Resolves once this many operations have their answer. */
  async reached(count: number): Promise<void> {
    while (this.operations.length < count) {
      if (this.stopped) throw new Error('The clients have stopped');
      await sleep(10);
    }
  }

  /** Sends every operation once more: an answer that was lost with its record shows up here. */
  async askAgain(): Promise<void> {
    const pending = this.operations.values();
    await inParallel(async () => {
      for (const { makeCall, answers, reference } of pending) {
        answers.push(await this.client.send(makeCall, seededRandom(this.seed, reference)));
      }
    });
  }

  private async order(index: number): Promise<void> {
    const random = seededRandom(this.seed, index);
    const { apiKeys } = this.fleet;
    const apiKey = apiKeys[index % apiKeys.length];
    // Merchants use the same keys, which must never meet.
    const key = `key-${Math.floor(index / apiKeys.length)}`;
    const reference = `order-${index}`;
    const amount = 100 + random(100_000);
    const card = RARE_CARDS[this.protection][random(20)] ?? 'tok_approved';
    const [refunds, settles] = [random(10) === 0, random(10) === 0];
    const perform = (kind: Operation['kind'], makeCall: () => Call) =>
      this.perform({ kind, reference, makeCall, answers: [] }, seededRandom(random(2 ** 32)));

    const path = this.protection === 'on' ? '/payments' : '/unprotected/payments';
    const call = { ...payment(key, { amount, card, reference }), path, apiKey };
    const paid = await perform('payment', () => call);
    if (paid.status !== 201 || this.protection === 'off') return;

    const { id, chargeId } = JSON.parse(paid.text);
    // Two refunds of 60% race: exactly one fits.
    const refund = (name: string) => () => ({
      path: `/payments/${id}/refunds`,
      apiKey,
      key: `${key}-refund-${name}`,
      body: { amount: Math.ceil(amount * 0.6) },
    });
    await Promise.all([
      ...(refunds ? ['a', 'b'].map((name) => perform('refund', refund(name))) : []),
      settles && perform('settlement', () => settlement(`event-${index}`, chargeId)),
    ]);
  }

  private async perform(operation: Operation, random: Random): Promise<Answer> {
    const copies = random(10) === 0 ? 2 : 1;
    const sends = Array.from({ length: copies }, () =>
      this.client.send(operation.makeCall, random),
    );
    operation.answers.push(...(await Promise.all(sends)));
    this.operations.push(operation);
    return operation.answers[0];
  }
}

export function settlement(id: string, chargeId: string, secret = WEBHOOK_SECRET): Call {
  const body = { id, type: 'charge.settled', chargeId };
  const headers = { [SIGNATURE_HEADER]: sign(secret, JSON.stringify(body)) };
  return { path: '/webhooks/processor', body, headers };
}

function inParallel(client: () => Promise<void>): Promise<unknown> {
  return Promise.all(Array.from({ length: CLIENTS }, client));
}
