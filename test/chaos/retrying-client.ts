import { setTimeout as sleep } from 'node:timers/promises';
import { post, type Answer } from '../../apps/demo/src/api-client.js';
import { signed, type Operation } from './operation.js';
import type { Random } from './random.js';
import { Tally } from './tally.js';

const TRY_TIMEOUT_MS = 2_000;
const GIVE_UP_MS = 90_000;

/** Sends operations to the fleet's processes, and notes the final answers in them. */
export class RetryingClient {
  /** Every try, by how it ended. */
  readonly tries = new Tally();

  constructor(private readonly origins: string[]) {}

  /** Tries one process after another until there is a final answer. */
  async send(operation: Operation, random: Random): Promise<void> {
    const deadline = Date.now() + GIVE_UP_MS;
    let answer = await this.tryOnce(operation, random);
    for (let pauseMs = 20; !isFinal(answer); pauseMs = Math.min(pauseMs * 2, 1_000)) {
      if (Date.now() > deadline) {
        throw new Error(`No final answer to ${operation.kind} ${operation.key}: ${answer?.text}`);
      }
      await sleep(random(pauseMs));
      answer = await this.tryOnce(operation, random);
    }
  }

  /** Retries elsewhere if `origin` is slow, but also hears what `origin` answers in the end. */
  async sendWithoutHangingUp(operation: Operation, random: Random, origin: string): Promise<void> {
    const first = this.tryOnce(operation, random, origin, GIVE_UP_MS);
    const answer = await Promise.race([
      first,
      sleep(TRY_TIMEOUT_MS * 2, undefined, { ref: false }),
    ]);
    if (!isFinal(answer)) await Promise.all([first, this.send(operation, random)]);
  }

  async tryOnce(
    operation: Operation,
    random: Random,
    origin = this.origins[random(this.origins.length)],
    timeoutMs = TRY_TIMEOUT_MS,
  ): Promise<Answer | undefined> {
    const call = operation.kind === 'settlement' ? signed(operation.call) : operation.call;
    const answer = await post(origin, call, timeoutMs).catch(() => undefined);
    this.tries.add(answer ? describe(answer) : 'no answer');
    if (isFinal(answer)) operation.answers.push(answer);
    else operation.metTrouble = true;
    return answer;
  }
}

function describe({ status, text, replayed }: Answer): string {
  const code = status > 402 && /"code":"(\w+)"/.exec(text)?.[1];
  return [status, code, replayed && 'replayed'].filter(Boolean).join(' ');
}

function isFinal(answer?: Answer): boolean {
  if (!answer) return false;
  const { status, text, replayed } = answer;
  return replayed || (status < 500 && !text.includes('"idempotency_key_in_flight"'));
}
