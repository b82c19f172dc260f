import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, LATE, within } from '../../core/async.js';
import type { Engine } from '../../core/engine.js';
import { logger } from '../../core/log.js';

const FIRST_PAUSE_MS = 500;
const MAX_PAUSE_MS = 30_000;
/** Shorter, since it adds to every outage. */
const MAX_STORE_PAUSE_MS = 4_000;
/** How often the store is tried while it refuses everything, however many messages wait. */
const PROBE_MS = 500;
const STORE_CHECK_MS = 5_000;
const ANY_KEY = { clientId: 'consumer:any', key: 'any' };

/** Where the messages of one server wait. Each wait ends early when its `signal` aborts. */
export class Backlog {
  private lastCheckFailed = false;
  private running = 0;
  private readonly forTurn = new Line();
  private readonly forStore = new Line();
  private probes?: NodeJS.Timeout;

  constructor(private readonly engine: Engine) {}

  /** Runs `attempt` when there is room. Resolves to nothing if `signal` aborts before that. */
  async inTurn<T>(signal: AbortSignal, attempt: () => Promise<T>): Promise<T | undefined> {
    if (signal.aborted) return undefined;
    // Half, so that a queue with no prefetch limit leaves room for HTTP.
    if (this.running < this.engine.inFlight.max / 2) this.running++;
    else if (!(await this.forTurn.join(signal))) return undefined;
    try {
      return await attempt();
    } finally {
      if (!this.forTurn.callNext()) this.running--;
    }
  }

  afterFailure(failures: number, signal: AbortSignal): Promise<void> {
    return backOff(failures, MAX_PAUSE_MS, signal);
  }

  async afterStoreFault(faults: number, signal: AbortSignal): Promise<void> {
    await backOff(faults, MAX_STORE_PAUSE_MS, signal);
    const probe = (): void => {
      if (this.forStore.callNext()) this.probes!.refresh();
      else this.probes = undefined;
    };
    this.probes ??= setTimeout(probe, PROBE_MS).unref();
    await this.forStore.join(signal);
  }

  get isInOutage(): boolean {
    return this.lastCheckFailed;
  }

  async isStoreAway(): Promise<boolean> {
    const lookup = this.engine.store().then((store) => store.find(ANY_KEY));
    const found = await within(STORE_CHECK_MS, lookup).catch(() => LATE);
    if (found === LATE && !this.lastCheckFailed) logger.warn('The store is away: messages wait.');
    return (this.lastCheckFailed = found === LATE);
  }

  /** A message has reached the store. Two more may try, so the pace doubles until one fails. */
  madeProgress(): void {
    this.lastCheckFailed = false;
    this.forStore.callNext();
    this.forStore.callNext();
  }
}

/** Doubles each time. The jitter parts messages that failed together. */
function backOff(times: number, maxMs: number, signal: AbortSignal): Promise<void> {
  const ms = Math.min(FIRST_PAUSE_MS * 2 ** (times - 1), maxMs) * (1 - Math.random() / 5);
  return sleep(ms, undefined, { signal }).catch(ignore);
}

/** First come, first served. */
class Line {
  private readonly waiting = new Set<() => void>();

  /** Resolves to true when called, and to false when `signal` aborts. */
  join(signal: AbortSignal): Promise<boolean> {
    if (signal.aborted) return Promise.resolve(false);
    return new Promise((resolve) => {
      const leave = (): void => {
        this.waiting.delete(leave);
        signal.removeEventListener('abort', leave);
        resolve(!signal.aborted);
      };
      this.waiting.add(leave);
      signal.addEventListener('abort', leave);
    });
  }

  callNext(): boolean {
    const [next] = this.waiting;
    next?.();
    return !!next;
  }
}
