import { isDeepStrictEqual } from 'node:util';
import { HttpException } from '@nestjs/common';
import { IdempotencyException, unavailable } from './exception.js';
import { deferred, ignore } from './async.js';
import type { Engine } from './engine.js';
import type { Limits } from './limits.js';
import { contained, logError } from './log.js';
import { type Origin, type OutcomeType, refusalType } from './outcome.js';
import { enterScope, leaveScopes, nearestScope } from './scope.js';
import type { Answer, Claim, ClaimRequest, NewRecord, RecordId } from './store.js';

type Phase = 'new' | 'claimed' | 'ending' | 'committed' | 'ended';

/**
 * One request, message or `run()` call on its way through claim, run and record. It reports exactly
 * one outcome, through whichever of `replay`, `commit`, `commitFailure` and `fail` ends it.
 */
export class Execution {
  id?: RecordId;
  claim?: Claim;
  handler: 'pending' | 'running' | 'returned' | 'threw' = 'pending';
  /** Set while the claim waits for an upload; a store calls it when it needs the claim sooner. */
  claimEarly?: () => Promise<unknown>;
  /** Rejects when `timeoutMs` has passed, after the claim was abandoned. */
  readonly timedOut: Promise<never>;

  private phase: Phase = 'new';
  private readonly startedAt = performance.now();
  private waitedMs = 0;
  private readonly timeout = deferred<never>();
  private timer?: NodeJS.Timeout;
  private request?: ClaimRequest;
  private readonly callbacks: (() => void)[] = [];

  constructor(
    readonly engine: Engine,
    readonly limits: Limits,
    readonly origin: Origin,
  ) {
    this.timedOut = this.timeout.promise;
    this.timedOut.catch(ignore);
  }

  static current(engine?: Engine): Execution | undefined {
    return nearestScope((scope) =>
      scope instanceof Execution && (!engine || scope.engine === engine) ? scope : undefined,
    );
  }

  get holdsClaim(): boolean {
    return this.phase === 'claimed';
  }

  /** Claims the key and resolves to nothing, or resolves to the record that is already there. */
  async acquire(id: RecordId | undefined): Promise<NewRecord | undefined> {
    const { engine, limits } = this;
    this.id = id;
    const mayJoin = this.origin.source === 'run' && !!Execution.current(engine)?.holdsClaim;
    // Locks are re-entrant on one connection, so the store would let this run twice.
    if (mayJoin && nearestScope((scope) => this.isRepeatOf(scope) || undefined)) {
      throw new Error('run() was called with a key that is already running further up the stack.');
    }
    if (engine.stopping.aborted && !mayJoin) {
      throw new IdempotencyException('idempotency_unavailable', 'The app is shutting down.');
    }
    const request: ClaimRequest = {
      id,
      ttlMs: limits.ttlMs,
      timeoutMs: limits.timeoutMs,
      patienceMs: limits.timeoutMs,
      isolationLevel: limits.isolationLevel,
      mayJoin,
      isWorking: () => this.handler === 'running',
    };
    engine.activity.begin();
    try {
      const store = await engine.store();
      const { result, waitedMs } = await engine.waitingRoom.admit(store, request, limits.waitMs);
      this.waitedMs = waitedMs;
      switch (result.state) {
        case 'finished':
          return result.record;
        case 'in_flight':
          throw new IdempotencyException('idempotency_key_in_flight');
        case 'unknown':
          throw new IdempotencyException('idempotency_outcome_unknown');
        case 'claimed':
          await this.hold(result.claim, request);
          return undefined;
      }
    } catch (error) {
      throw asRefusal('The store is unavailable', error);
    } finally {
      engine.activity.end();
    }
  }

  run<T>(work: () => T): T {
    return Execution.current() === this ? work() : enterScope(this, work);
  }

  replay(record: NewRecord, fingerprint: Buffer): Answer {
    if (!record.fingerprint.equals(fingerprint)) {
      throw new IdempotencyException('idempotency_key_reused');
    }
    this.end('ended', this.waitedMs > 0 ? 'waited' : 'replayed', record.answer.status);
    return record.answer;
  }

  /** If this rejects with the claim still held, the caller may go on to store the failure. */
  async commit(record: NewRecord): Promise<void> {
    const claim = this.claim!;
    if (claim.prepare) await this.beforeTimeout(this.run(() => claim.prepare!()));
    await this.finish(() => claim.commit(record));
    this.end('committed', 'executed', record.answer.status, { stored: !!this.id });
    for (const callback of this.callbacks) callback();
  }

  async commitFailure(record: NewRecord, error: unknown): Promise<void> {
    await this.finish(() => this.claim!.commitFailure(record));
    this.end('ended', 'failed', record.answer.status, { stored: !!this.id, error });
  }

  /** Ends with nothing stored. Does nothing if the execution has already ended. */
  async fail(error: unknown, status?: number, stillWorking = false): Promise<void> {
    if (this.phase === 'new') return this.end('ended', refusalType(error), status, { error });
    if (this.phase !== 'claimed') return;
    this.phase = 'ending';
    const claim = this.claim!;
    const abandon = stillWorking || this.handler === 'running';
    await this.beforeTimeout(abandon ? claim.abandon() : claim.release()).catch(ignore);
    this.end('ended', 'failed', status, { error });
  }

  /** Whether the same request could succeed if it ran again. */
  isTransient(error: unknown): boolean {
    if (error instanceof IdempotencyException && error.retryable) return true;
    return this.claim?.isTransient?.(error) ?? false;
  }

  /** Turns a deadlock or a lost connection into "try again", unless the app chose its own 4xx. */
  explain(error: unknown): unknown {
    const isDeliberate = error instanceof HttpException && error.getStatus() < 500;
    if (isDeliberate || (error instanceof IdempotencyException && error.retryable)) return error;
    return this.isTransient(error) ? unavailable('The work can be retried', error) : error;
  }

  afterCommit(callback: () => unknown): void {
    const start = (): void =>
      this.engine.runInBackground('An afterCommit callback', () => this.run(callback));
    if (this.claim?.afterCommit) this.claim.afterCommit(start);
    else if (this.phase === 'committed') start();
    else this.callbacks.push(start);
  }

  private isRepeatOf(scope: object): boolean {
    if (!(scope instanceof Execution) || scope.engine !== this.engine) return false;
    return scope.holdsClaim && isDeepStrictEqual(scope.id, this.id);
  }

  private async hold(claim: Claim, request: ClaimRequest): Promise<void> {
    if (this.phase !== 'new') {
      // The caller was answered from outside while it waited.
      await claim.release();
      this.engine.waitingRoom.leave(request);
      throw new IdempotencyException('idempotency_timeout');
    }
    this.phase = 'claimed';
    this.claim = claim;
    this.request = request;
    this.engine.activity.begin();
    this.timer = setTimeout(() => this.expire(), this.limits.timeoutMs);
  }

  private expire(): void {
    const reason = `The work was still unfinished after timeoutMs (${this.limits.timeoutMs} ms).`;
    const error = new IdempotencyException('idempotency_timeout', reason);
    void this.claim!.abandon();
    this.end('ended', 'failed', undefined, { error });
    this.timeout.reject(error);
  }

  private beforeTimeout<T>(step: Promise<T>): Promise<T> {
    return Promise.race([this.timedOut, step]);
  }

  private async finish(step: () => Promise<void>): Promise<void> {
    if (this.phase !== 'claimed') throw new IdempotencyException('idempotency_timeout');
    this.phase = 'ending';
    try {
      await this.beforeTimeout(step());
    } catch (cause) {
      const error = asRefusal('The answer could not be stored', cause);
      this.end('ended', 'failed', undefined, { error });
      throw error;
    }
  }

  private end(
    phase: Phase,
    type: OutcomeType,
    status: number | undefined,
    { stored = false, error }: { stored?: boolean; error?: unknown } = {},
  ): void {
    if (this.phase === 'ended' || this.phase === 'committed') return;
    this.phase = phase;
    if (this.request) {
      clearTimeout(this.timer);
      this.engine.waitingRoom.leave(this.request);
      // A turn of the event loop later, the answer has left and the callbacks have started.
      setImmediate(() => this.engine.activity.end());
    }
    if (error instanceof IdempotencyException) {
      status ??= error.getStatus();
      // Nest logs no HttpException, and the client is not told the reason for a 5xx.
      const isRoutine = type === 'refused' && this.engine.stopping.aborted;
      if (error.getStatus() >= 500 && !isRoutine)
        logError(`${this.origin.operation} ${error.code}`, error);
    }
    const { onOutcome } = this.engine;
    if (!onOutcome) return;
    const timing = { durationMs: performance.now() - this.startedAt, waitedMs: this.waitedMs };
    const outcome = { type, ...this.origin, ...this.id, ...timing, stored, error };
    if (this.origin.source !== 'http') status = undefined;
    void leaveScopes(() => contained('onOutcome', () => onOutcome({ ...outcome, status })));
  }
}

function asRefusal(what: string, error: unknown): IdempotencyException {
  return error instanceof IdempotencyException ? error : unavailable(what, error);
}
