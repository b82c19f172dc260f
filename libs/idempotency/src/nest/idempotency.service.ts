import { isDeepStrictEqual } from 'node:util';
import { type HttpException, Inject, Injectable } from '@nestjs/common';
import type { Stored } from '../core/codec/stored.js';
import { Engine } from '../core/engine.js';
import { messageOf, misuse } from '../core/exception.js';
import { Execution, type StepOptions, type StepRunner, type StepWork } from '../core/execution.js';
import { errorOf } from '../core/fate.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { type ClientId, clientScope, consumerScope, type Key, keyText } from '../core/identity.js';
import { logger } from '../core/log.js';
import { Notes } from '../core/notes.js';
import { runOnce } from '../core/run-once.js';
import type { RecordId, StoredRecord } from '../core/store.js';
import { resume, settle, type Settlement } from '../core/take-over.js';
import {
  describeOperation,
  type UnfinishedOperation,
  type UnfinishedQuery,
} from '../core/unfinished.js';
import { validated } from '../core/validated.js';
import {
  type IdempotencyModuleOptions,
  type LimitOptions,
  MODULE_OPTIONS,
} from '../core/options.js';
import { limitsOf } from '../core/limits.js';
import { LIMIT_RULES, STEP_RULES, UNFINISHED_RULES } from './validate-options.js';

/** A key within a client's scope, which HTTP requests share, or a consumer's, which they cannot. */
export type KeyAddress = { key: Key } & (
  { clientId: ClientId; consumer?: never } | { consumer: string; clientId?: never }
);

export type RunRequest = KeyAddress & LimitOptions & { payload?: unknown };

export interface RunResult<T> {
  result: Stored<T>;
  replayed: boolean;
}

/** What `find()` tells of a key. One that runs has no `route` or `steps` before its first step. */
export type KeyStatus =
  | { state: 'finished'; record: StoredRecord }
  | ({ state: 'unfinished' | 'in_flight' } & Partial<UnfinishedOperation>)
  /** Its method has returned `result`, or failed for good with `error`, and no retry has come. */
  | { state: 'resumed'; result?: unknown; error?: HttpException }
  | { state: 'unknown' };

function recordId({ clientId, consumer, key }: KeyAddress): RecordId {
  const scope = consumer === undefined ? clientScope(clientId) : consumerScope(consumer);
  return { clientId: scope, key: keyText(key) };
}

function needsKey(method: string): Error {
  return new Error(`${method} needs a key: call it under @Idempotent() or run(), with a key sent.`);
}

/** Locks are re-entrant on one connection, so the store would let it run twice. */
function assertNotRunning(id: RecordId, outer: Execution | undefined): void {
  for (; outer; outer = outer.outer) {
    if (outer.phase !== 'running' || !isDeepStrictEqual(outer.id, id)) continue;
    throw new Error('run() was called with a key that is already running further up the stack.');
  }
}

/** Throws unless `step()` may be called so. Catching that does not save the request. */
function stepsOf(execution: Execution, work: unknown, options: object): StepRunner {
  // MemoryStore could run it, but a test must not pass what Postgres refuses.
  const isNested = execution.unitOfWork?.isNested ?? execution.outer?.phase === 'running';
  try {
    if (typeof work !== 'function') throw new TypeError('step() needs a name and a function.');
    validated('IdempotencyService.step()', options, STEP_RULES);
    if (!execution.id) throw needsKey('step()');
    if (isNested) {
      throw new Error(
        'step() cannot be called in a run() inside another request. Make it a step of that request.',
      );
    }
    if (execution.steps) return execution.steps;
    throw new Error(
      'step() does not work here. It needs Postgres or MemoryStore, and cannot be in an undo or settle().',
    );
  } catch (error) {
    const refusal = misuse(messageOf(error));
    if (isNested) execution.outer?.refuse(refusal);
    throw execution.refuse(refusal);
  }
}

@Injectable()
export class IdempotencyService {
  constructor(
    @Inject(Engine) private readonly engine: Engine,
    @Inject(MODULE_OPTIONS) private readonly options: IdempotencyModuleOptions,
  ) {}

  /**
   * Runs `work` once for the key, and commits its writes with its result. A failure is rolled back
   * and not stored. The result is the stored copy on the first call too, so every call gets the same.
   */
  async run<T>(request: RunRequest, work: () => T | Promise<T>): Promise<RunResult<T>> {
    const { clientId, consumer, key, payload, ...overrides } = request;
    const options = {
      ...this.options,
      ...validated('IdempotencyService.run()', overrides, LIMIT_RULES),
    };
    const { body, replayed } = await runOnce(this.engine, {
      origin: { source: 'run', operation: 'run' },
      limits: limitsOf(options, consumer !== undefined),
      identify: (execution) => {
        const id = recordId({ clientId, consumer, key } as KeyAddress);
        assertNotRunning(id, execution.outer);
        return { id, fingerprint: fingerprintOf('run', payload) };
      },
      work: async (execution) => {
        const result = await execution.attempt(() => execution.asHandler(work));
        return this.engine.codec.encode(result, 'the result of run()');
      },
    });
    return { result: this.engine.codec.decode(body) as Stored<T>, replayed };
  }

  /**
   * Commits `work`'s writes together with its result. On a retry, a step that has finished returns
   * that result without running. Send the `key` that `work` is given to the system that it calls.
   */
  async step<T>(name: string, work: StepWork<T>, options: StepOptions<T> = {}): Promise<Stored<T>> {
    const execution = Execution.current(this.engine);
    if (!execution) throw needsKey('step()');
    const steps = stepsOf(execution, work, options);
    return (await steps.run(name, work, options as StepOptions)) as Stored<T>;
  }

  /** A key to send downstream: the same on every retry, different for each client, key and name. */
  deriveKey(name: string): string {
    if (typeof name !== 'string' || !name) throw new TypeError('deriveKey() needs a name.');
    const key = Execution.current(this.engine)?.deriveKey(name);
    if (key) return key;
    throw needsKey('deriveKey()');
  }

  /** Waits for a lock that keeps out every instance's requests until this one's next commit. */
  async lock(name: string): Promise<void> {
    if (typeof name !== 'string' || !name) throw new TypeError('lock() needs a name.');
    const execution = Execution.current(this.engine);
    if (!execution)
      throw new Error('lock() needs a transaction: call it under @Idempotent() or run().');
    return execution.lock(name);
  }

  /** Runs `callback` once the commit has succeeded, or now if there is none to wait for. */
  afterCommit(callback: () => unknown): void {
    const execution = Execution.current(this.engine);
    if (execution) execution.afterCommit(callback);
    else this.engine.runInBackground('An afterCommit callback', callback);
  }

  /** Runs `work` on another connection, so that its writes survive the request's rollback. */
  async outsideTransaction<T>(work: () => T | Promise<T>): Promise<T> {
    const unitOfWork = Execution.current(this.engine)?.unitOfWork;
    return unitOfWork ? unitOfWork.outside(work) : work();
  }

  async find(address: KeyAddress): Promise<KeyStatus | undefined> {
    const id = recordId(address);
    const found = await (await this.engine.store()).find(id);
    if (found?.state !== 'finished') {
      const operation = found && 'operation' in found && found.operation;
      return operation
        ? { ...describeOperation(operation, this.engine), state: found.state }
        : found && { state: found.state };
    }
    const { method, ...opened } = new Notes(this.engine.vault, id).openRecord(found.record);
    if (!method) return { ...found, record: { ...found.record, ...opened } };
    const { answer } = opened;
    return answer.status < 400
      ? { state: 'resumed', result: this.engine.codec.decode(answer.body) }
      : { state: 'resumed', error: errorOf(answer) };
  }

  /** The operations that have begun steps, have stored no answer and are not running. Oldest first. */
  async unfinished(query: UnfinishedQuery = {}): Promise<UnfinishedOperation[]> {
    const given = validated('IdempotencyService.unfinished()', query, UNFINISHED_RULES);
    const after = given.after && { ...recordId(given.after), startedAt: given.after.startedAt };
    const clientId = given.clientId === undefined ? undefined : clientScope(given.clientId);
    const page = { olderThanMs: 0, limit: 100, ...given, clientId, after };
    const operations = (await (await this.engine.store()).unfinished?.(page)) ?? [];
    return operations.map((operation) => describeOperation(operation, this.engine));
  }

  /**
   * Tries now to finish an operation of a `@Resumable()` method. Resolves to false if it was not
   * unfinished, and to true if it has ended, even in a final failure. Rejects if it stays unfinished.
   */
  async resume(address: KeyAddress): Promise<boolean> {
    const result = await resume(this.engine, recordId(address));
    if (result && !result.stored) throw result.error;
    return !!result;
  }

  /** Ends an unfinished operation: commits `work`'s writes with the answer that it gives to every retry. */
  async settle(
    address: KeyAddress,
    work: (operation: UnfinishedOperation) => Settlement | Promise<Settlement>,
  ): Promise<void> {
    if (typeof work !== 'function')
      throw new TypeError('settle() needs an address and a function.');
    const result = await settle(this.engine, recordId(address), work);
    if (!result)
      throw new Error('settle() needs an unfinished operation. This key is finished or unknown.');
    if (!result.stored) throw result.error;
  }

  /** Lets the key run again. Resolves to false if there was nothing to forget. */
  async forget(address: KeyAddress): Promise<boolean> {
    return (await this.engine.store()).forget(recordId(address));
  }

  /** Removes a client's keys and steps, except those that are running. Resolves to the number of keys. */
  async forgetClient(clientId: ClientId): Promise<number> {
    const scope = clientScope(clientId);
    const store = await this.engine.store();
    if (store.forgetClient) return store.forgetClient(scope);
    throw new Error('forgetClient() does not work on this store, which has no such method.');
  }

  /** Deletes expired keys and resolves to their number. */
  async prune(): Promise<number> {
    const store = await this.engine.store();
    const removed = (await store.prune?.(this.engine.stopping)) ?? 0;
    if (removed > 0) logger.log(`Pruned ${removed} expired keys`);
    return removed;
  }
}
