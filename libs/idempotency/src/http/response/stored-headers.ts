import { type OutgoingHttpHeaders, validateHeaderName, validateHeaderValue } from 'node:http';
import type { AnswerHeaders } from '../../core/store.js';

export const REPLAYED_HEADER = 'Idempotent-Replayed';

const NEVER_STORED = new Set([
  'set-cookie',
  'date',
  'content-length',
  REPLAYED_HEADER.toLowerCase(),
  // Hop-by-hop, as in RFC 9110.
  'connection',
  'keep-alive',
  'proxy-authenticate',
  'proxy-authorization',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
]);

export function assertValid(headers: OutgoingHttpHeaders): void {
  for (const [name, value] of Object.entries(headers)) {
    if (value === undefined) continue;
    validateHeaderName(name);
    validateHeaderValue(name, String(value));
  }
}

/** The headers that the route set: those that differ from what middleware and guards had left. */
export function routeHeaders(
  sent: OutgoingHttpHeaders,
  before: OutgoingHttpHeaders,
): AnswerHeaders {
  const hopByHop = sent.connection
    ?.toString()
    .toLowerCase()
    .split(/\s*,\s*/);
  const stored: AnswerHeaders = {};
  for (const name in sent) {
    const value = sent[name];
    if (value === undefined || NEVER_STORED.has(name) || hopByHop?.includes(name)) continue;
    if (name in before && String(before[name]) === String(value)) continue;
    stored[name] = Array.isArray(value) ? value : String(value);
  }
  return stored;
}
