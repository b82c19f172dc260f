import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, within } from '../core/async.js';
import { messageOf } from '../core/exception.js';
import { logger } from '../core/log.js';
import { inTime, mastersOf, REPLY_TIMEOUT_MS, type RedisClient, type RedisNode } from './client.js';

/** Settings change under a running app, by CONFIG SET, a restart or a failover. */
const FRESH_MS = 1_000;

/** One silent server of a cluster must not hold up the keys of the others. */
const RECHECK_TIMEOUT_MS = 100;

/** Keeps the store off a Redis that may lose keys, since a lost key runs again. */
export class SettingsGuard {
  /** What Redis last showed to be wrong. Absent until it has answered. */
  private faults?: string[];
  private askedAt = -Infinity;
  private asking?: Promise<void>;

  constructor(private readonly client: RedisClient) {}

  /** A Redis that is away does not stop the app: `check` holds requests back until it answers. */
  async open(): Promise<void> {
    // The app may be about to connect a lazy client itself, which throws if another has done so.
    const probe = this.client.status === 'wait' ? this.client.duplicate() : undefined;
    probe?.on('error', ignore);
    const deadline = performance.now() + REPLY_TIMEOUT_MS;
    do await within(deadline - performance.now(), this.ask(probe));
    while (!this.faults && (await sleep(50, performance.now() + 50 < deadline)));
    probe?.disconnect();

    if (this.faults) this.assertSafe();
    else logger.warn('Redis does not answer. Requests get 503 until its settings can be checked.');
  }

  /** Rejects unless keys are safe. Returns nothing while that is known. */
  check(timeoutMs: number): Promise<void> | undefined {
    const wasSafe = this.faults?.length === 0;
    if (wasSafe && performance.now() - this.askedAt < FRESH_MS) return undefined;
    const waitMs = Math.min(timeoutMs, wasSafe ? RECHECK_TIMEOUT_MS : REPLY_TIMEOUT_MS);
    return within(waitMs, this.ask()).then(() => this.assertSafe());
  }

  private assertSafe(): void {
    if (!this.faults) throw new Error('Redis has not answered the check of its settings');
    if (this.faults.length === 0) return;
    throw new Error(
      `RedisStore: this Redis may lose keys, and a lost key runs again: ${this.faults.join('; ')}. ` +
        'For tests, or a service that is durable in another way, pass { allowKeyLoss: true }.',
    );
  }

  private ask(client = this.client): Promise<void> {
    this.askedAt = performance.now();
    return (this.asking ??= this.read(client)
      .catch(ignore)
      .finally(() => (this.asking = undefined)));
  }

  /** A server that is silent takes no claims either, so those that answer decide. */
  private async read(client: RedisClient): Promise<void> {
    const replies = await Promise.allSettled((await mastersOf(client)).map(faultsOf));
    const answers = replies.filter((reply) => reply.status === 'fulfilled');
    if (answers.length > 0) this.faults = [...new Set(answers.flatMap(({ value }) => value))];
  }
}

/** Asks INFO, because managed services disable CONFIG. */
async function faultsOf(node: RedisNode): Promise<string[]> {
  let info: string;
  try {
    info = (await inTime(Promise.all([node.info('memory'), node.info('persistence')]))).join('\n');
  } catch (error) {
    if (!/^(NOPERM|ERR unknown command)/.test(messageOf(error))) throw error;
    return ['it refuses INFO, which shows maxmemory-policy and appendonly (allow that command)'];
  }
  const policy = /^maxmemory_policy:(\S+)/m.exec(info)?.[1] ?? 'not shown by INFO';
  const faults = [];
  if (policy !== 'noeviction') faults.push(`maxmemory-policy is ${policy} (set it to noeviction)`);
  if (!/^aof_enabled:1/m.test(info)) faults.push('appendonly is not on (set it to yes)');
  return faults;
}
