import { deferred } from '../../core/async.js';
import { IdempotencyException } from '../../core/exception.js';
import type { Frame } from '../transaction/frame.js';
import type { Wait } from '../transaction/hooks.js';
import type { Ask } from './catalog.js';
import type { Participant } from './participant.js';
import { overlaps, type Tables } from './sql-analyzer.js';

/** The waker may need a mutex that the woken request holds, and nothing would see that deadlock. */
const TIMEOUT_MS = 5_000;

/** An answer from Postgres to a transaction that has uncommitted writes. */
interface Answer {
  waker: HandOver;
  frame: Frame;
  isWrite: boolean;
  /** One for each request that it has woken. */
  dependencies: Map<HandOver, Dependency>;
}

/** The woken request may have written in its waker's transaction, or may need to see its writes. */
interface Dependency {
  waker: HandOver;
  /** Its work ended on the answer to a write, which is what a queue's stray task looks like. */
  isLikely: boolean;
  ended: Promise<void>;
  end(isKept: boolean): void;
}

/** The answer whose promises are running now. One for all the requests of a store. */
export class LatestAnswer {
  current?: Answer;

  /** Called from a promise, so the tick comes after all the promises that follow from it. */
  note(answer: Answer): void {
    if (!this.current) process.nextTick(() => this.clear());
    this.current = answer;
  }

  /** A read that wakes several requests has filled a cache, and has handed nothing over. */
  private clear(): void {
    const { isWrite, dependencies } = this.current!;
    this.current = undefined;
    if (!isWrite && dependencies.size > 1) for (const each of dependencies.values()) each.end(true);
  }
}

/**
 * Catches a mutex that is released before the commit, and a queue that runs one request's task in
 * another's async context. Node runs one thing at a time, so a request that acts in the same run of
 * promises as another's answer has been woken by it. Its reads then wait for that request, and it is
 * refused if that request is undone. It cannot catch a hand-over by timer or from another process.
 */
export class HandOver {
  /** Both are kept by `request`, for all the request's transactions. */
  private dependencies?: Set<Dependency>;
  private dependents?: Set<Dependency>;
  private refusal?: Error;
  private readonly request: HandOver;

  constructor(
    private readonly latest: LatestAnswer,
    private readonly participant: Participant,
    parent: HandOver | undefined,
  ) {
    this.request = parent?.request ?? this;
  }

  noteAnswer(isWrite: boolean): void {
    const { stack } = this.participant.transaction;
    if (stack.isOver || !stack.above().some(({ hasWriter }) => hasWriter)) return;
    this.latest.note({ waker: this, frame: stack.top, isWrite, dependencies: new Map() });
  }

  /** The request is issuing a statement, or its work has ended. */
  noteAction(hasEnded: boolean): void {
    const { request } = this;
    const answer = this.latest.current;
    if (!answer || answer.waker.request === request || answer.dependencies.has(request)) return;
    const { waker, frame } = answer;
    const isLikely = hasEnded && answer.isWrite;
    // A refusal is not passed on to whoever merely comes next.
    if (waker.request.refusal && !isLikely) return;
    const own = (request.dependencies ??= new Set());
    const theirs = (waker.request.dependents ??= new Set());
    const { promise: ended, resolve } = deferred();
    const end = (isKept: boolean): void => {
      theirs.delete(dependency);
      if (own.delete(dependency) && !isKept) request.refuse('was rolled back');
      resolve();
    };
    const dependency: Dependency = { waker, isLikely, ended, end };
    own.add(dependency);
    theirs.add(dependency);
    answer.dependencies.set(request, dependency);
    waker.participant.transaction.stack.onEnd(frame, end);
  }

  /** Holds a read back until the wakers whose writes it could see have ended. */
  beforeRead(reads: Tables, top: Frame, ask: Ask): Wait {
    const { dependencies } = this.request;
    if (!dependencies?.size) return undefined;
    const visible = [...dependencies].filter(({ waker }) =>
      overlaps(reads, waker.participant.written),
    );
    return visible.length > 0 ? this.waitForAll(visible, TIMEOUT_MS, ask, top.closed()) : undefined;
  }

  /** Waits for every waker. Rejects if the request has been refused. */
  settle(ask: Ask): Wait {
    const { dependencies, refusal } = this;
    if (refusal) return Promise.reject(refusal);
    if (!dependencies?.size) return undefined;
    // Otherwise one slow request would hold up a whole line of others.
    this.releaseDependents();
    // Holding no lock, it can wait. Giving up would repeat a write that its waker then commits.
    const { lazy, terms } = this.participant.transaction;
    const timeoutMs = lazy.hasBegun ? TIMEOUT_MS : terms.timeoutMs;
    return this.waitForAll([...dependencies], timeoutMs, ask).then(() => this.settle(ask));
  }

  private async waitForAll(
    all: Dependency[],
    timeoutMs: number,
    ask: Ask,
    undone?: Promise<void>,
  ): Promise<void> {
    for (const dependency of all) {
      const event = undone ? Promise.race([dependency.ended, undone]) : dependency.ended;
      const isInTime = await this.participant.waitFor(
        dependency.waker.participant,
        event,
        timeoutMs,
        ask,
      );
      if (!undone || !isInTime) dependency.end(true);
      if (!isInTime) throw this.request.refuse(`was not committed within ${timeoutMs} ms`);
    }
  }

  private refuse(what: string): Error {
    const reason =
      `A shared mutex or queue woke this request after another's work, which ${what}. ` +
      'Use idempotency.lock() in place of a mutex.';
    this.refusal ??= new IdempotencyException('idempotency_unavailable', reason);
    this.releaseDependents();
    return this.participant.transaction.state.refuse(this.refusal);
  }

  private releaseDependents(): void {
    for (const each of this.dependents ?? []) if (!each.isLikely) each.end(true);
  }
}
