import { randomUUID } from 'node:crypto';
import { ignore, LATE, within } from '../../core/async.js';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  NewRecord,
  RecordId,
} from '../../core/store.js';
import { integer, validated } from '../../setup/validate-options.js';
import { decodeRecord, encodeRecord, redisKey } from './record-format.js';
import {
  claimScript,
  findScript,
  finishScript,
  forgetScript,
  leaseScript,
  type RedisClient,
  releaseScript,
  type Script,
} from './scripts.js';

export interface RedisStoreOptions {
  /** Default: `idempotency:`. */
  prefix?: string;
  /** How long after its last sign of life an owner counts as dead. Default: 10 000. */
  leaseMs?: number;
  /** Lets a retry take over a dead owner's key, so the handler may run twice. Default: false. */
  runAgainAfterCrash?: boolean;
}

/** ioredis queues commands while it reconnects; a request is not kept waiting longer than this. */
const PATIENCE_MS = 5_000;

const DISCONNECTED = new Set(['reconnecting', 'close', 'end']);

const done = (): Promise<void> => Promise.resolve();
const NO_KEY: Claim = { commit: done, commitFailure: done, release: done, abandon: done };

/** Promises at most one run: nothing here is atomic with the handler's effects. */
export class RedisStore implements IdempotencyStore {
  private readonly options: Required<RedisStoreOptions>;

  constructor(
    private readonly client: RedisClient,
    options: RedisStoreOptions = {},
  ) {
    if (typeof client?.callBuffer !== 'function') {
      throw new TypeError('RedisStore: the client must be an ioredis Redis or Cluster.');
    }
    const given = validated('RedisStore', options, {
      prefix: ['text', (value) => typeof value === 'string'],
      leaseMs: integer(100, 3_600_000),
      runAgainAfterCrash: ['true or false', (value) => typeof value === 'boolean'],
    });
    this.options = { prefix: 'idempotency:', leaseMs: 10_000, runAgainAfterCrash: false, ...given };
  }

  async claim({ id, ttlMs, timeoutMs, patienceMs }: ClaimRequest): Promise<ClaimResult> {
    if (!id) return { state: 'claimed', claim: NO_KEY };
    if (DISCONNECTED.has(this.client.status)) throw new Error('Redis is not connected');
    const { prefix, leaseMs, runAgainAfterCrash } = this.options;
    const [key, owner] = [redisKey(prefix, id), randomUUID()];
    // However short ttlMs is, the claim must not expire under a handler that is still allowed to run.
    const claimTtlMs = Math.max(ttlMs, timeoutMs + leaseMs);

    const claiming = claimScript(
      this.client,
      key,
      owner,
      leaseMs,
      claimTtlMs,
      Number(runAgainAfterCrash),
    );
    const reply = (await inTime(claiming, patienceMs).catch((error: unknown) => {
      // The claim may have been made, or may still be, for a handler that will never run.
      const release = (): Promise<unknown> => releaseScript(this.client, key, owner);
      claiming.then(release, release).catch(ignore);
      throw error;
    })) as Buffer;

    const state = stateOf(reply);
    if (state === 'claimed') return { state, claim: this.hold(key, owner, ttlMs, claimTtlMs) };
    return state ? { state } : { state: 'finished', record: decodeRecord(reply) };
  }

  async find(id: RecordId): Promise<FoundKey | undefined> {
    const [value, expiresAt] = (await this.call(findScript, id)) as [Buffer | null, number];
    if (!value) return undefined;
    const state = stateOf(value);
    if (state === 'in_flight' || state === 'unknown') return { state };
    return {
      state: 'finished',
      record: { ...decodeRecord(value), expiresAt: new Date(expiresAt) },
    };
  }

  async forget(id: RecordId): Promise<boolean> {
    return (await this.call(forgetScript, id)) === 1;
  }

  private call(script: Script, id: RecordId): Promise<unknown> {
    return inTime(script(this.client, redisKey(this.options.prefix, id)));
  }

  private hold(key: string, owner: string, ttlMs: number, claimTtlMs: number): Claim {
    const { client, options } = this;
    const renew = (): void =>
      void leaseScript(client, key, owner, options.leaseMs, claimTtlMs).catch(ignore);
    const heartbeat = setInterval(renew, options.leaseMs / 3).unref();
    const end = (script: Script, ...args: (Buffer | number)[]): Promise<unknown> => {
      clearInterval(heartbeat);
      return inTime(script(client, key, owner, ...args));
    };
    const commit = async (record: NewRecord): Promise<void> => {
      if ((await end(finishScript, ttlMs, encodeRecord(record))) === 1) return;
      throw new Error('The key has been forgotten, taken over or lost by Redis');
    };
    return {
      commit,
      commitFailure: commit,
      release: () => end(releaseScript).then(ignore, ignore),
      abandon: () => end(leaseScript, 0, claimTtlMs).then(ignore, ignore),
    };
  }
}

function stateOf(reply: Buffer): 'claimed' | 'in_flight' | 'unknown' | undefined {
  const name = reply.toString('latin1', 0, 10);
  return name === 'claimed' || name === 'in_flight' || name === 'unknown' ? name : undefined;
}

async function inTime(reply: Promise<unknown>, patienceMs = PATIENCE_MS): Promise<unknown> {
  const result = await within(Math.min(patienceMs, PATIENCE_MS), reply);
  if (result === LATE) throw new Error('Redis did not answer in time');
  return result;
}
