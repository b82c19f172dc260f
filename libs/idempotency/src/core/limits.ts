import type { LimitOptions } from './options.js';
import type { IsolationLevel } from './store.js';

export const DAY_MS = 86_400_000;

export interface Limits {
  ttlMs: number;
  waitMs: number;
  timeoutMs: number;
  maxResponseBytes: number;
  isolationLevel?: IsolationLevel;
}

/** Brokers and webhook senders redeliver for days, so a consumer's keys are kept longer. */
export function limitsOf(options: LimitOptions, isConsumer: boolean): Limits {
  return {
    ttlMs: options.ttlMs ?? (isConsumer ? 7 * DAY_MS : DAY_MS),
    waitMs: options.waitMs ?? 5_000,
    timeoutMs: options.timeoutMs ?? 60_000,
    maxResponseBytes: options.maxResponseBytes ?? 10 * 2 ** 20,
    isolationLevel: options.isolationLevel,
  };
}
