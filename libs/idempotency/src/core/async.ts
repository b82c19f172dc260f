import { setImmediate as nextTurn } from 'node:timers/promises';

export interface Deferred<T> {
  promise: Promise<T>;
  resolve: (value: T) => void;
  reject: (error: unknown) => void;
}

export function deferred<T = void>(): Deferred<T> {
  const result = {} as Deferred<T>;
  result.promise = new Promise((resolve, reject) => {
    result.resolve = resolve;
    result.reject = reject;
  });
  return result;
}

export function ignore(): void {}

export const LATE = Symbol('late');

/** Settles as `promise` does, or resolves to `LATE` after `ms`. Leaves no timer behind. */
export function within<T>(ms: number, promise: Promise<T>): Promise<T | typeof LATE> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(resolve, ms, LATE);
    promise.then(
      (value) => (clearTimeout(timer), resolve(value)),
      (error: Error) => (clearTimeout(timer), reject(error)),
    );
  });
}

let batch: Promise<void> | undefined;

/**
 * Resolves for all its callers together, `turns` turns of the event loop after the first. Turns are
 * short if the loop is idle. The callers then run the same code while it is in the CPU's caches, and
 * share their writes to the store.
 */
export function nextBatch(turns: number): Promise<void> {
  return (batch ??= gather(turns));
}

async function gather(turns: number): Promise<void> {
  do await nextTurn();
  while (--turns > 0);
  batch = undefined;
}

/** Counts unfinished work, so that shutdown can wait for it. */
export class Activity {
  private count = 0;
  private allDone?: Deferred<void>;

  get isIdle(): boolean {
    return this.count === 0;
  }

  begin(): void {
    this.count++;
  }

  end(): void {
    if (--this.count > 0) return;
    this.allDone?.resolve();
    this.allDone = undefined;
  }

  async idle(): Promise<void> {
    if (this.count > 0) await (this.allDone ??= deferred()).promise;
  }
}
