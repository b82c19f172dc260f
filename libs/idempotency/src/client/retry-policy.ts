import type { RetryLimits } from './options.js';

const TRY_AGAIN = new Set([408, 425, 429]);

export type Verdict = 'final' | 'retry' | 'unauthorized' | 'outcome_unknown';

export function verdictOn(response: Response, body: ArrayBuffer, isRetry: boolean): Verdict {
  const { status, headers } = response;
  if (headers.get('Idempotent-Replayed') === 'true') return 'final';
  // A first 5xx does not say whether it was stored. If it was, the next try gets its replay.
  if (status >= 500 || TRY_AGAIN.has(status)) return 'retry';
  // Guards run before the key is looked up, so this says nothing about the earlier tries.
  if (isRetry && (status === 401 || status === 403)) return 'unauthorized';
  if (status !== 409) return 'final';

  // An app's exception filter may move the code or drop it, and CORS may hide Retry-After.
  const text = new TextDecoder().decode(body);
  if (text.includes('"idempotency_outcome_unknown"')) return 'outcome_unknown';
  const isInFlight = text.includes('"idempotency_key_in_flight"') || headers.has('Retry-After');
  return isInFlight ? 'retry' : 'final';
}

export function retryAfterMs(response: Response | undefined): number {
  const value = response?.headers.get('Retry-After');
  if (!response || !value) return 0;
  if (/^\d+(\.\d+)?$/.test(value)) return Number(value) * 1000;
  // A date is on the server's clock, which may differ from this one.
  const now = Date.parse(response.headers.get('Date') ?? '') || Date.now();
  return Math.max(Date.parse(value) - now, 0) || 0;
}

/** From half to all of the doubling delay, so that clients that failed together spread out. */
export function backoffMs(attempt: number, { baseDelayMs, maxDelayMs }: RetryLimits): number {
  const ceiling = Math.min(baseDelayMs * 2 ** Math.min(attempt - 1, 31), maxDelayMs);
  return (ceiling * (1 + Math.random())) / 2;
}
