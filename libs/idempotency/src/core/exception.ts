import { STATUS_CODES } from 'node:http';
import { HttpException } from '@nestjs/common';

interface Refusal {
  status: number;
  detail: string;
  /** The same request may succeed later, so this answer is never stored. */
  retryable?: true;
}

const REFUSALS = {
  idempotency_key_missing: { status: 400, detail: 'The request needs an idempotency key.' },
  idempotency_key_invalid: { status: 400, detail: 'The idempotency key is not valid.' },
  idempotency_body_too_deep: { status: 400, detail: 'The body is nested too deeply.' },
  idempotency_key_in_flight: {
    status: 409,
    detail: 'A request with this idempotency key is still running. Retry with the same key.',
    retryable: true,
  },
  idempotency_outcome_unknown: {
    status: 409,
    detail: 'A request with this idempotency key was interrupted and may have taken effect.',
  },
  idempotency_body_unreadable: {
    status: 415,
    detail: 'The body is in a form that cannot be compared with a retry.',
  },
  idempotency_key_reused: {
    status: 422,
    detail: 'This idempotency key was used for a different request.',
  },
  idempotency_client_missing: { status: 500, detail: 'The server cannot identify the client.' },
  idempotency_response_too_large: {
    status: 500,
    detail: 'The answer is larger than maxResponseBytes.',
  },
  idempotency_steps_changed: {
    status: 500,
    detail: 'The request cannot be resumed, because its steps have changed since it began.',
  },
  idempotency_misuse: { status: 500, detail: 'The handler has a fault, and no answer was stored.' },
  idempotency_transaction_failed: {
    status: 500,
    detail: 'The request could not be committed and was rolled back.',
  },
  idempotency_unavailable: {
    status: 503,
    detail: 'The request could not be completed now. Retry with the same key.',
    retryable: true,
  },
  idempotency_step_unfinished: {
    status: 503,
    detail: 'A call to another system has not been settled yet. Retry with the same key.',
    retryable: true,
  },
  idempotency_timeout: {
    status: 503,
    detail: 'The request took too long. Retry with the same key.',
    retryable: true,
  },
} satisfies Record<string, Refusal>;

export type IdempotencyErrorCode = keyof typeof REFUSALS;

/**
 * Every refusal of the library. The response is RFC 9457 problem details plus Nest's usual members.
 * `message` holds the reason; for a 5xx it is kept from the client, since it may quote SQL errors.
 */
export class IdempotencyException extends HttpException {
  readonly retryable: boolean;

  constructor(
    readonly code: IdempotencyErrorCode,
    reason?: string,
    cause?: unknown,
  ) {
    const { status, detail: general, retryable }: Refusal = REFUSALS[code];
    const detail = status < 500 ? (reason ?? general) : general;
    const title = STATUS_CODES[status];
    const problem = { type: 'about:blank', title, status, detail, code };
    super({ ...problem, statusCode: status, error: title, message: detail }, status, { cause });
    this.message = reason ?? general;
    this.retryable = retryable ?? false;
  }
}

/** Takes anything that an app may throw, or give as a cause. */
export function messageOf(error: unknown): string {
  // A refused connection is an AggregateError that has only a code.
  const { message, code } = Object(error) as { message?: string; code?: string };
  try {
    return String(message || code || error);
  } catch {
    return 'an object that has no text';
  }
}

export function unavailable(what: string, cause: unknown): IdempotencyException {
  return new IdempotencyException('idempotency_unavailable', `${what}: ${messageOf(cause)}`, cause);
}

/** The app's code has broken a rule. `reason` names the fix. */
export function misuse(reason: string, cause?: unknown): IdempotencyException {
  return new IdempotencyException('idempotency_misuse', reason, cause);
}

export function stepsChanged(what: string, cause?: unknown): IdempotencyException {
  const reason = `An earlier attempt ${what}. Restore that code, or settle() the operation.`;
  return new IdempotencyException('idempotency_steps_changed', reason, cause);
}

export function isRetryable(error: unknown): error is IdempotencyException {
  return error instanceof IdempotencyException && error.retryable;
}

export function asRefusal(what: string, error: unknown): IdempotencyException {
  return error instanceof IdempotencyException ? error : unavailable(what, error);
}

export function storeIsAway(error: unknown): never {
  throw asRefusal('The store is unavailable', error);
}

export function tooLarge(maxResponseBytes: number): IdempotencyException {
  const reason = `The answer is larger than maxResponseBytes (${maxResponseBytes} bytes).`;
  return new IdempotencyException('idempotency_response_too_large', reason);
}
