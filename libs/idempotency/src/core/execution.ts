import { HttpException } from '@nestjs/common';
import type { Stored } from './codec/stored.js';
import type { UnitOfWork } from './unit-of-work.js';
import type { Engine } from './engine.js';
import { IdempotencyException, isRetryable, misuse, unavailable } from './exception.js';
import { derivedKey } from './identity.js';
import type { Limits } from './limits.js';
import type { Origin } from './outcome.js';
import { DETACHED, enterScope, nearestScope } from './scope.js';
import type { Answer, Claim, RecordId } from './store.js';

type HandlerState = 'pending' | 'running' | 'returned' | 'threw';

/** The part of `Steps` that running code reaches through its execution. */
export interface StepRunner {
  run(name: string, work: StepWork<unknown>, options: StepOptions): Promise<unknown>;
  /** Calls a `@Resumable()` method, unless it has been resumed to its end already. */
  call(name: string, args: unknown[], invoke: (args: unknown[]) => unknown): Promise<unknown>;
  /** The handler is starting again from its top. */
  rewind(): void;
  /** Whether this attempt or an earlier one has begun a step. */
  readonly hasBegun: boolean;
  /** A final failure ends this operation even on a transport that otherwise stores none. */
  readonly keepsFailure: boolean;
  /** Its call of a `@Resumable()` method, with the result or the final failure once there is one. */
  readonly method?: { name: string; answer?: Answer };
  /** The step that threw in this attempt, if another system may have acted on it. */
  readonly unknownStep?: { name: string; key: string; isFirstTry: boolean };
}

export type StepWork<T> = (step: { key: string }) => T | Promise<T>;

export interface StepOptions<T = unknown> {
  /** Runs in place of the work after an attempt that began this step and did not finish it. */
  recover?: StepWork<T>;
  /** Takes back what the step did, if the operation later fails with a final 4xx. It is a step too. */
  undo?: (result: Stored<T>, step: { key: string }) => unknown;
}

/** What running code can learn of its own request, and ask of it. */
export class Execution {
  // Written by `execute` alone.
  phase: 'claiming' | 'running' | 'committing' | 'committed' | 'failed' = 'claiming';
  id?: RecordId;
  unitOfWork?: UnitOfWork;
  /** All that it needs of the claim. Nest 10 and 11 keep whatever a finished execution holds. */
  takeLock?: Claim['lock'];
  steps?: StepRunner;
  waitedMs = 0;
  /** Set if it pauses for `nextBatch`, to run side by side with other requests. */
  batchTurns?: number;
  /** Its failure is stored, so no retry can succeed. */
  hasFailedForGood = false;

  readonly startedAt = performance.now();
  /** The execution whose code has started this one. */
  readonly outer: Execution | undefined;
  /** See `refuse`. */
  refusal?: Error;
  /** What the latest attempt's handler threw, before any interceptor changed it. */
  handlerError: unknown;
  private handlerState: HandlerState = 'pending';
  private attempts = 0;
  private readonly keyTakenFrom = { step: false, deriveKey: false };
  private derivedNames?: Set<string>;
  private callbacks?: (() => void)[];

  constructor(
    readonly engine: Engine,
    readonly origin: Origin,
    readonly limits: Limits,
  ) {
    this.outer = origin.source === 'run' ? Execution.current(engine) : undefined;
  }

  static current(engine?: Engine): Execution | undefined {
    return nearestScope((scope) =>
      scope instanceof Execution && (!engine || scope.engine === engine) ? scope : undefined,
    );
  }

  get handler(): HandlerState {
    return this.handlerState;
  }

  /** It has been given a key for an outside call, and a retry can resume where it stopped. */
  get tookKey(): boolean {
    const { step, deriveKey } = this.keyTakenFrom;
    return (step || deriveKey) && !!(this.unitOfWork ?? this.steps);
  }

  get tookDerivedKey(): boolean {
    return this.keyTakenFrom.deriveKey && this.tookKey;
  }

  run<T>(work: () => T): T {
    return Execution.current() === this ? work() : enterScope(this, work);
  }

  /** One try of the pipes and the handler. An interceptor may make several. */
  attempt<T>(work: () => Promise<T>): Promise<T> {
    this.attempts++;
    this.derivedNames = this.refusal = this.handlerError = undefined;
    if (this.handlerState === 'running') this.handlerState = 'threw';
    this.steps?.rewind();
    return this.run(() => this.unitOfWork?.attempt(work) ?? work());
  }

  /** Runs `work` as the handler, and notes when it begins and how it ends. */
  async asHandler<T>(work: () => T): Promise<Awaited<T>> {
    // A slow pipe can outlast the claim, and the handler never runs without one.
    if (this.phase !== 'running') throw new IdempotencyException('idempotency_timeout');
    const { attempts } = this;
    this.handlerState = 'running';
    try {
      const result = await work();
      if (attempts === this.attempts) this.handlerState = 'returned';
      return result;
    } catch (error) {
      if (attempts === this.attempts) [this.handlerState, this.handlerError] = ['threw', error];
      throw error;
    }
  }

  /** The handler has returned, but has said in another way that it failed. */
  disown(): void {
    if (this.handlerState === 'returned') this.handlerState = 'threw';
  }

  takeKey(from: 'step' | 'deriveKey'): void {
    this.keyTakenFrom[from] = true;
    this.outer?.takeKey(from);
  }

  deriveKey(name: string): string | undefined {
    if (!this.id) return undefined;
    // A shared queue can run another request's task in this one's async context.
    if (this.derivedNames?.has(name)) {
      const reason =
        `deriveKey(${JSON.stringify(name)}) was called twice. Call it once, outside any queue or ` +
        'retry loop, and pass the key on. Give another call another name.';
      throw this.refuse(misuse(reason));
    }
    (this.derivedNames ??= new Set()).add(name);
    this.takeKey('deriveKey');
    return derivedKey(this.id, name);
  }

  lock(name: string): Promise<void> {
    // A nested run() commits with its request.
    if (this.outer?.phase === 'running') return this.outer.lock(name);
    if (this.takeLock) return this.takeLock(name);
    throw this.refuse(misuse('lock() does not work here. It needs Postgres or MemoryStore.'));
  }

  /** Makes the attempt fail with `error` and store nothing, even if the handler catches it. */
  refuse(error: Error): Error {
    this.refusal ??= error;
    return error;
  }

  /** Turns a deadlock or a lost connection into "try again", unless the app chose its own 4xx. */
  explain(error: unknown): unknown {
    const isDeliberate = error instanceof HttpException && error.getStatus() < 500;
    if (isDeliberate || isRetryable(error) || !this.unitOfWork?.isTransient(error)) return error;
    return unavailable('The work can be retried', error);
  }

  afterCommit(callback: () => unknown): void {
    const start = (): void =>
      this.engine.runInBackground('An afterCommit callback', () =>
        // A lazy query, such as Prisma's, runs where it is awaited.
        this.run(() => enterScope(DETACHED, async () => await callback())),
      );
    // What an interceptor writes after a failure is committed too, but the request is not.
    if (this.unitOfWork)
      this.unitOfWork.onEnd(
        (kept, isByStep) => kept && (isByStep || this.phase !== 'failed') && start(),
      );
    else if (this.phase === 'committed') start();
    else (this.callbacks ??= []).push(start);
  }

  /** Runs a step on a store without transactions, so that its callbacks share its fate. */
  async asStep<T>(work: () => Promise<T>): Promise<T> {
    const earlier = this.callbacks;
    const own: (() => void)[] = (this.callbacks = []);
    const result = await work().finally(() => (this.callbacks = earlier));
    for (const start of own) start();
    return result;
  }

  committed(): void {
    this.phase = 'committed';
    for (const start of this.callbacks ?? []) start();
  }
}
