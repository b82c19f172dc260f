import { keyHeaderValue, keyInHeader } from './key.js';
import { badOption, type IdempotentRequestInit, retryLimits } from './options.js';
import { backoffMs, retryAfterMs, type Verdict, verdictOn } from './retry-policy.js';
import { abortable, limited, pause } from './timing.js';
import { UnsettledError, type UnsettledReason } from './unsettled.error.js';

type Input = string | URL | Request;

interface Try {
  verdict: Verdict;
  response?: Response;
  cause?: unknown;
}

/**
 * `fetch()` for one operation: every try sends the same key and the same bytes. Resolves to the
 * final answer, whatever its status, or rejects with an `UnsettledError` that carries the key.
 */
export async function idempotentFetch(
  input: Input,
  init: IdempotentRequestInit = {},
): Promise<Response> {
  const limits = retryLimits(init);
  const { fetch: send = fetch } = init;
  if (typeof send !== 'function') throw badOption('fetch', 'a function');
  // A malformed request throws here. From fetch(), that would look like a lost connection.
  const request = new Request(input, { duplex: 'half', ...init });
  const signal = init.signal ?? (input instanceof Request ? input : request).signal;
  const { key, headers, body } = await abortable(signal, () => resendable(request, init));

  for (let attempt = 1; ; attempt++) {
    const last = await limited<Try>(limits.timeoutMs, signal, async (signal) => {
      const arriving = await send(input, { ...init, headers, body, signal });
      const [response, bytes] = await received(arriving);
      return { response, verdict: verdictOn(response, bytes, attempt > 1) };
    }).catch((cause: unknown): Try => ({ verdict: 'retry', cause }));

    const giveUp = (reason: UnsettledReason, cause = last.cause): never => {
      throw new UnsettledError(reason, key, attempt, { response: last.response, cause });
    };
    if (last.verdict === 'final') return last.response!;
    if (last.verdict !== 'retry') giveUp(last.verdict);
    if (signal.aborted) giveUp('aborted', signal.reason);
    if (attempt === limits.attempts) giveUp('attempts');
    const askedMs = retryAfterMs(last.response);
    if (askedMs > limits.maxDelayMs) giveUp('retry_after');
    const delayMs = Math.min(askedMs + backoffMs(attempt, limits), limits.maxDelayMs);
    await pause(delayMs, signal).catch((cause: unknown) => giveUp('aborted', cause));
  }
}

/** Reads an answer to its end, so that one that is cut off counts as lost. The caller gets a copy. */
async function received(arriving: Response): Promise<[copy: Response, bytes: ArrayBuffer]> {
  if (!arriving.body || 'getReader' in arriving.body) {
    return [arriving.clone(), await arriving.arrayBuffer()];
  }
  // node-fetch has Node's streams, which stall while a clone of them is unread.
  const bytes = await arriving.arrayBuffer();
  const copy = new Response(bytes.byteLength > 0 ? bytes : null, arriving);
  const { url, redirected } = arriving;
  Object.defineProperties(copy, { url: { value: url }, redirected: { value: redirected } });
  return [copy, bytes];
}

/** Reads the body once: a stream cannot be read twice, and a form gets a new boundary each time. */
async function resendable(
  request: Request,
  { key: option, keyHeader = 'Idempotency-Key' }: IdempotentRequestInit,
): Promise<{ key: string; headers: Headers; body?: Blob }> {
  const headers = new Headers(request.headers);
  const preset = keyInHeader(headers.get(keyHeader));
  if (preset !== undefined && option !== undefined) {
    throw badOption('key', `left out when the ${keyHeader} header is set`);
  }
  const chosen = option === undefined ? (preset ?? crypto.randomUUID()) : option;
  const key = typeof chosen === 'function' ? await chosen(request.clone()) : chosen;
  headers.set(keyHeader, keyHeaderValue(key));
  const hasBody = request.method !== 'GET' && request.method !== 'HEAD';
  return { key, headers, body: hasBody ? await request.blob() : undefined };
}
