import type { OutgoingHttpHeaders } from 'node:http';
import type { IdempotencyException } from '../../core/exception.js';
import type { HttpAnswer } from './response-buffer.js';

const RETRY_AFTER_SECONDS = '1';

/** `isClosing`: retries on a kept-alive connection would keep a closing server open for ever. */
export function refusalHeaders(
  refusal: IdempotencyException,
  isClosing: boolean,
): OutgoingHttpHeaders {
  return {
    ...(refusal.retryable && { 'retry-after': RETRY_AFTER_SECONDS }),
    ...(isClosing && { connection: 'close' }),
  };
}

/** The IETF draft has both forms. The header outlasts a filter that reshapes the body. */
export function linkToDocs(
  refusal: IdempotencyException,
  docsUrl: string,
  headers: OutgoingHttpHeaders,
): OutgoingHttpHeaders {
  const { href } = new URL(docsUrl);
  Object.assign(refusal.getResponse(), { type: href });
  return {
    ...headers,
    link: [headers.link ?? [], `<${href}>; rel="describedby"`].flat().join(', '),
  };
}

export function problemOf(refusal: IdempotencyException, headers: OutgoingHttpHeaders): HttpAnswer {
  return {
    status: refusal.getStatus(),
    headers: { ...headers, 'content-type': 'application/problem+json; charset=utf-8' },
    body: Buffer.from(JSON.stringify(refusal.getResponse())),
  };
}

/** What a filter has made of a refusal. It may reshape it, but not turn it into a success. */
export function asFiltered(answer: HttpAnswer, problem: HttpAnswer): HttpAnswer {
  if (answer.status < 400) return problem;
  if (!answer.body.equals(problem.body)) return answer;
  return {
    ...answer,
    headers: { ...answer.headers, 'content-type': problem.headers['content-type'] },
  };
}
