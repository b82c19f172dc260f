import { Inject, Injectable } from '@nestjs/common';
import { Engine } from '../core/engine.js';
import { Execution } from '../core/execution.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { runAsHandler } from '../core/handler-watch.js';
import {
  clientScope,
  consumerScope,
  derivedKey,
  type IdPart,
  type Key,
  keyText,
} from '../core/identity.js';
import { logger } from '../core/log.js';
import { runOnce } from '../core/run-once.js';
import type { FoundKey, RecordId } from '../core/store.js';
import { validated } from '../core/validated.js';
import {
  type IdempotencyModuleOptions,
  type LimitOptions,
  MODULE_OPTIONS,
} from '../core/options.js';
import { limitsOf } from '../core/limits.js';
import { LIMIT_RULES } from './validate-options.js';

/** A key within a client's scope, which HTTP requests share, or a consumer's, which they cannot. */
export type KeyAddress = { key: Key } & (
  { clientId: IdPart; consumer?: never } | { consumer: string; clientId?: never }
);

export type RunRequest = KeyAddress & LimitOptions & { payload?: unknown };

/** What is left of `T` after a round trip through JSON. */
export type AsJson<T> = T extends { toJSON(): infer Json }
  ? Json
  : T extends object
    ? { [K in keyof T]: AsJson<T[K]> }
    : T;

export interface RunResult<T> {
  result: AsJson<T>;
  replayed: boolean;
}

function recordId({ clientId, consumer, key }: KeyAddress): RecordId {
  const scope = consumer === undefined ? clientScope(clientId) : consumerScope(consumer);
  return { clientId: scope, key: keyText(key) };
}

@Injectable()
export class IdempotencyService {
  constructor(
    @Inject(Engine) private readonly engine: Engine,
    @Inject(MODULE_OPTIONS) private readonly options: IdempotencyModuleOptions,
  ) {}

  /**
   * Runs `work` once for the key, and commits its writes with its result. A failure is rolled back
   * and not stored. The result goes through JSON on the first call too, so every call gets the same.
   */
  async run<T>(request: RunRequest, work: () => T | Promise<T>): Promise<RunResult<T>> {
    const { clientId, consumer, key, payload, ...overrides } = request;
    const options = {
      ...this.options,
      ...validated('IdempotencyService.run()', overrides, LIMIT_RULES),
    };
    const limits = limitsOf(options, consumer !== undefined);
    const execution = new Execution(this.engine, limits, { source: 'run', operation: 'run' });
    const { json, replayed } = await runOnce(execution, {
      identify: () => ({
        id: recordId({ clientId, consumer, key } as KeyAddress),
        fingerprint: fingerprintOf('run', payload),
      }),
      work: () => runAsHandler(execution, work),
    });
    return { result: (json ? JSON.parse(json) : undefined) as AsJson<T>, replayed };
  }

  /** A key to send downstream: the same on every retry, different for each client, key and name. */
  deriveKey(name: string): string {
    if (typeof name !== 'string' || !name) throw new TypeError('deriveKey() needs a name.');
    const id = Execution.current(this.engine)?.id;
    if (id) return derivedKey(id, name);
    throw new Error(
      'deriveKey() needs a key: call it under @Idempotent() or run(), with a key sent.',
    );
  }

  /** Runs `callback` once the commit has succeeded, or now if there is none to wait for. */
  afterCommit(callback: () => unknown): void {
    const execution = Execution.current(this.engine);
    if (execution) execution.afterCommit(callback);
    else this.engine.runInBackground('An afterCommit callback', callback);
  }

  /** Runs `work` on another connection, so that its writes survive the request's rollback. */
  async outsideTransaction<T>(work: () => T | Promise<T>): Promise<T> {
    const execution = Execution.current(this.engine);
    const store = await this.engine.store();
    if (!execution || !store.outsideTransaction) return work();
    return store.outsideTransaction(work, execution.limits.timeoutMs);
  }

  async find(address: KeyAddress): Promise<FoundKey | undefined> {
    return (await this.engine.store()).find(recordId(address));
  }

  /** Lets the key run again. Resolves to false if there was nothing to forget. */
  async forget(address: KeyAddress): Promise<boolean> {
    return (await this.engine.store()).forget(recordId(address));
  }

  /** Deletes expired keys and resolves to their number. */
  async prune(): Promise<number> {
    const store = await this.engine.store();
    const removed = (await store.prune?.(this.engine.stopping)) ?? 0;
    if (removed > 0) logger.log(`Pruned ${removed} expired keys`);
    return removed;
  }
}
