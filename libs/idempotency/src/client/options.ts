export interface RetryLimits {
  /** Tries in all, the first included. Default: 8. */
  attempts: number;
  /** The limit for each try, until the answer's last byte. Default: 30 000. */
  timeoutMs: number;
  /** The first pause, which doubles with each try. Default: 250. */
  baseDelayMs: number;
  /** The longest pause. A longer `Retry-After` ends the retries. Default: 30 000. */
  maxDelayMs: number;
}

export interface IdempotentRequestInit extends RequestInit, Partial<RetryLimits> {
  /** Default: the key header's value if it is set, else a new UUID. */
  key?: string | ((request: Request) => string | Promise<string>);
  /** Default: `Idempotency-Key`. */
  keyHeader?: string;
  /** Sends each try. Default: the global `fetch`. */
  fetch?: (input: string | URL | Request, init: RequestInit) => Promise<Response>;
}

/** A timer set for longer than this fires at once. */
const MAX_TIMER_MS = 2 ** 31 - 1;

export function badOption(name: string, expected: string): TypeError {
  return new TypeError(`idempotentFetch(): "${name}" must be ${expected}.`);
}

export function retryLimits(init: Partial<RetryLimits>): RetryLimits {
  const integer = (name: keyof RetryLimits, min: number, byDefault: number): number => {
    const value = init[name] ?? byDefault;
    if (Number.isInteger(value) && value >= min && value <= MAX_TIMER_MS) return value;
    throw badOption(name, `an integer from ${min} to ${MAX_TIMER_MS}`);
  };
  return {
    attempts: integer('attempts', 1, 8),
    timeoutMs: integer('timeoutMs', 1, 30_000),
    baseDelayMs: integer('baseDelayMs', 0, 250),
    maxDelayMs: integer('maxDelayMs', 0, 30_000),
  };
}
