import { setTimeout as sleep } from 'node:timers/promises';
import {
  Inject,
  Injectable,
  type OnApplicationBootstrap,
  type OnModuleDestroy,
  type OnModuleInit,
} from '@nestjs/common';
import { DiscoveryService, MetadataScanner } from '@nestjs/core';
import { ignore } from '../core/async.js';
import { Engine } from '../core/engine.js';
import { IdempotencyException } from '../core/exception.js';
import { logError } from '../core/log.js';
import type { RecordId } from '../core/store.js';
import { resume } from '../core/take-over.js';
import { metadata, RESUMABLE } from '../transport/metadata.js';

const MAX_AT_ONCE = 5;
const MAX_POLL_MS = 5_000;

/** So a system that is down gets at most five calls a second from an instance. */
const REST_AFTER_FAILURE_MS = 200;

type Methods = Record<string, (...args: unknown[]) => unknown>;

/** Finds the `@Resumable()` methods, and calls them again for operations that have been idle. */
@Injectable()
export class IdempotencyResumer implements OnModuleInit, OnApplicationBootstrap, OnModuleDestroy {
  private readonly stopper = new AbortController();

  constructor(
    @Inject(Engine) private readonly engine: Engine,
    @Inject(DiscoveryService) private readonly discovery: DiscoveryService,
  ) {}

  onModuleInit(): void {
    const { discovery } = this;
    const owners = new Map<string, { instance: unknown; label: string }>();
    const resumables = (this.engine.resumables = new Map<string, Methods[string]>());
    for (const wrapper of [...discovery.getProviders(), ...discovery.getControllers()]) {
      const instance = wrapper.instance as Methods | undefined;
      const prototype = instance && (Object.getPrototypeOf(instance) as object | null);
      for (const key of new MetadataScanner().getAllMethodNames(prototype ?? null)) {
        const name = metadata<string>(RESUMABLE, prototype!, key);
        if (!name) continue;
        const label = `${prototype!.constructor.name}.${key}`;
        const other = owners.get(name) ?? { instance, label };
        if (wrapper.isTransient || !wrapper.isDependencyTreeStatic()) {
          throw new Error(
            `@Resumable() on ${label} needs a singleton, since no request is there when it resumes. ` +
              'Inject nothing request-scoped, and pass what it needs as arguments.',
          );
        }
        if (other.instance !== instance || other.label !== label) {
          throw new Error(
            `@Resumable("${name}") is on both ${other.label} and ${label}. Give each method a name ` +
              'of its own, and provide each class in one module.',
          );
        }
        owners.set(name, other);
        resumables.set(name, (...args) => instance![key](...args));
      }
    }
  }

  onApplicationBootstrap(): void {
    const { resumeAfterMs = 60_000 } = this.engine.options;
    if (resumeAfterMs !== false && this.engine.resumables!.size > 0) void this.poll(resumeAfterMs);
  }

  /** The engine waits for the operations that are under way. */
  onModuleDestroy(): void {
    this.stopper.abort();
  }

  private async poll(idleMs: number): Promise<void> {
    const { signal } = this.stopper;
    const pollMs = Math.min(idleMs / 2, MAX_POLL_MS);
    for (let restMs = pollMs; ;) {
      await sleep(restMs, undefined, { signal, ref: false }).catch(ignore);
      if (signal.aborted) return;
      this.engine.activity.begin();
      try {
        const failed = await Promise.all((await this.due(idleMs)).map((id) => this.fails(id)));
        restMs = failed.length ? failed.filter(Boolean).length * REST_AFTER_FAILURE_MS : pollMs;
      } catch (error) {
        logError('Looking for operations to resume failed', error);
        restMs = Math.max(pollMs, MAX_AT_ONCE * REST_AFTER_FAILURE_MS);
      }
      this.engine.activity.end();
    }
  }

  /** The second half of `maxInFlight` is left to requests. */
  private async due(idleMs: number): Promise<RecordId[]> {
    const { inFlight, resumables } = this.engine;
    const limit = Math.min(MAX_AT_ONCE, Math.ceil(inFlight.max / 2) - inFlight.total);
    const query = { names: [...resumables!.keys()], idleMs, limit };
    return (limit > 0 && (await (await this.engine.store()).takeDue?.(query))) || [];
  }

  private async fails(id: RecordId): Promise<boolean> {
    const log = (error: unknown): void => logError(`Resuming ${JSON.stringify(id)} failed`, error);
    try {
      const result = await resume(this.engine, id);
      if (!result || result.stored) return false;
      if (!isInFlight(result.error)) log(result.error);
      return result.type !== 'conflicted';
    } catch (error) {
      if (!isInFlight(error)) log(error);
      return false;
    }
  }
}

function isInFlight(error: unknown): boolean {
  return error instanceof IdempotencyException && error.code === 'idempotency_key_in_flight';
}
