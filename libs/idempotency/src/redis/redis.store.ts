import { randomUUID } from 'node:crypto';
import { ignore } from '../core/async.js';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  NewRecord,
  RecordId,
} from '../core/store.js';
import { integer, validated } from '../core/validated.js';
import { inTime, keysFrom, REPLY_TIMEOUT_MS, type RedisClient } from './client.js';
import { decodeRecord, encodeRecord, redisKey } from './record-format.js';
import { defineScripts, type Integer, type Scripts } from './scripts.js';
import { SettingsGuard } from './settings-guard.js';

export interface RedisStoreOptions {
  /** Default: `idempotency:`. */
  prefix?: string;
  /** How long after its last sign of life an owner counts as dead. Default: 10 000. */
  leaseMs?: number;
  /** Lets a retry take over a dead owner's key, so the handler may run twice. Default: false. */
  runAgainAfterCrash?: boolean;
  /** Accepts a Redis that may evict keys or keeps no append-only file. Default: false. */
  allowKeyLoss?: boolean;
}

const DEFAULTS = {
  prefix: 'idempotency:',
  leaseMs: 10_000,
  runAgainAfterCrash: false,
  allowKeyLoss: false,
};

const DISCONNECTED = new Set(['reconnecting', 'close', 'end']);

const done = (): Promise<void> => Promise.resolve();
const NO_KEY: Claim = { commit: done, commitFailure: done, release: done, abandon: done };

/** Promises at most one run: nothing here is atomic with the handler's effects. */
export class RedisStore implements IdempotencyStore {
  /** Each write to Redis costs both sides far more than a command in it. More turns gain nothing. */
  readonly batchTurns = 4;
  private readonly options: Required<RedisStoreOptions>;
  private readonly scripts: Scripts;
  private readonly settings?: SettingsGuard;

  constructor(
    private readonly client: RedisClient,
    options: RedisStoreOptions = {},
  ) {
    if (typeof client?.defineCommand !== 'function') {
      throw new TypeError('RedisStore: the client must be an ioredis Redis or Cluster.');
    }
    const given = validated('RedisStore', options, {
      prefix: ['text', (value) => typeof value === 'string'],
      leaseMs: integer(100, 3_600_000),
      runAgainAfterCrash: ['true or false', (value) => typeof value === 'boolean'],
      allowKeyLoss: ['true or false', (value) => typeof value === 'boolean'],
    });
    this.options = { ...DEFAULTS, ...given };
    this.scripts = defineScripts(client);
    if (!this.options.allowKeyLoss) this.settings = new SettingsGuard(client);
  }

  async open(): Promise<void> {
    await this.settings?.open();
  }

  async claim({ id, ttlMs, timeoutMs, patienceMs }: ClaimRequest): Promise<ClaimResult> {
    if (!id) return { state: 'claimed', claim: NO_KEY };
    if (DISCONNECTED.has(this.client.status)) throw new Error('Redis is not connected');
    const deadline = performance.now() + Math.min(patienceMs, REPLY_TIMEOUT_MS);
    const checking = this.settings?.check(patienceMs);
    if (checking) await checking;
    const { leaseMs, runAgainAfterCrash } = this.options;
    const [key, owner] = [this.keyOf(id), randomUUID()];
    // However short ttlMs is, the claim must not expire under a handler that is still allowed to run.
    const claimTtlMs = Math.max(ttlMs, timeoutMs + leaseMs);

    const claiming = this.scripts.claim(
      key,
      owner,
      leaseMs,
      claimTtlMs,
      Number(runAgainAfterCrash),
    );
    let reply;
    try {
      reply = await inTime(claiming, deadline - performance.now());
    } catch (error) {
      // The claim may have been made, or may still be, for a handler that will never run.
      const release = (): Promise<Integer> => this.scripts.release(key, owner);
      claiming.then(release, release).catch(ignore);
      throw error;
    }

    const state = stateOf(reply);
    if (state === 'claimed') return { state, claim: this.hold(key, owner, ttlMs, claimTtlMs) };
    return state ? { state } : { state: 'finished', record: decodeRecord(reply) };
  }

  async find(id: RecordId): Promise<FoundKey | undefined> {
    const [value, expiresAt] = await inTime(this.scripts.find(this.keyOf(id)));
    if (!value) return undefined;
    const state = stateOf(value);
    if (state === 'in_flight' || state === 'unknown') return { state };
    return {
      state: 'finished',
      record: { ...decodeRecord(value), expiresAt: new Date(Number(expiresAt)) },
    };
  }

  async forget(id: RecordId): Promise<boolean> {
    return Number(await inTime(this.scripts.forget(this.keyOf(id)))) === 1;
  }

  async forgetClient(clientId: string): Promise<number> {
    const start = this.keyOf({ clientId, key: '' });
    let count = 0;
    for await (const batch of keysFrom(this.client, start)) {
      // A further separator marks a key of another store, whose prefix begins like this one.
      const own = batch.filter((key) => !key.includes(':', start.length));
      const removed = await inTime(Promise.all(own.map((key) => this.scripts.forget(key))));
      count += removed.filter(Number).length;
    }
    return count;
  }

  private keyOf(id: RecordId): string {
    return redisKey(this.options.prefix, id);
  }

  private hold(key: string, owner: string, ttlMs: number, claimTtlMs: number): Claim {
    const { scripts } = this;
    const { leaseMs } = this.options;
    const renew = (): void => void scripts.lease(key, owner, leaseMs, claimTtlMs).catch(ignore);
    const heartbeat = setInterval(renew, leaseMs / 3).unref();
    const end = (ending: Promise<Integer>): Promise<Integer> => {
      clearInterval(heartbeat);
      return inTime(ending);
    };
    const commit = async (record: NewRecord): Promise<void> => {
      if (Number(await end(scripts.finish(key, owner, ttlMs, encodeRecord(record)))) === 1) return;
      throw new Error('The key has been forgotten, taken over or lost by Redis');
    };
    return {
      commit,
      commitFailure: commit,
      release: () => end(scripts.release(key, owner)).then(ignore, ignore),
      abandon: () => end(scripts.lease(key, owner, 0, claimTtlMs)).then(ignore, ignore),
    };
  }
}

function stateOf(reply: Buffer): 'claimed' | 'in_flight' | 'unknown' | undefined {
  const name = reply.toString('latin1', 0, 10);
  return name === 'claimed' || name === 'in_flight' || name === 'unknown' ? name : undefined;
}
