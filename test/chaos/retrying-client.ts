import { setTimeout as sleep } from 'node:timers/promises';
import { post, type Answer, type Call } from '../../apps/demo/src/api-client.js';
import type { Random } from './random.js';
import { Tally } from './tally.js';

const TRY_TIMEOUT_MS = 2_000;
const GIVE_UP_MS = 60_000;
const RETRYABLE_CONFLICTS = ['idempotency_key_in_flight', 'refund_unfinished'];

/** Sends a call to one process after another until it gets a final answer. */
export class RetryingClient {
  /** Every try, by how it ended. */
  readonly tries = new Tally();

  constructor(private readonly origins: string[]) {}

  /** `makeCall` runs for each try, since a webhook's signature grows old. */
  async send(makeCall: () => Call, random: Random): Promise<Answer> {
    const deadline = Date.now() + GIVE_UP_MS;
    for (let pauseMs = 20; ; pauseMs = Math.min(pauseMs * 2, 400)) {
      const call = makeCall();
      const origin = this.origins[random(this.origins.length)];
      const answer = await post(origin, call, TRY_TIMEOUT_MS).catch(() => undefined);
      this.tries.add(
        answer ? `${answer.status}${answer.replayed ? ' replayed' : ''}` : 'no answer',
      );
      if (answer && isFinal(answer)) return answer;
      if (Date.now() > deadline) {
        throw new Error(`No final answer to ${call.path}, key ${call.key}: ${answer?.text}`);
      }
      await sleep(random(pauseMs));
    }
  }
}

function isFinal({ status, text, replayed }: Answer): boolean {
  if (replayed) return true;
  return status === 409 ? !RETRYABLE_CONFLICTS.includes(JSON.parse(text).code) : status < 500;
}
