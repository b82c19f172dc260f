import { HttpException } from '@nestjs/common';
import type { IdempotencyErrorCode, IdempotencyException } from '../core/exception.js';

/** From Nest 11 on, this is the class of the errors that Nest does not log. */
const ExpectedError = Object.getPrototypeOf(HttpException) as ErrorConstructor;

/** Not an `HttpException`, because the Apollo driver replaces the `code` of those. */
export class MutationRefusal extends ExpectedError {
  readonly extensions: {
    code: IdempotencyErrorCode;
    status: number;
    retryable: boolean;
    docsUrl?: string;
  };

  constructor(cause: IdempotencyException, docsUrl?: string) {
    // The exception's own message may quote SQL errors.
    super((cause.getResponse() as { detail: string }).detail, { cause });
    this.extensions = { code: cause.code, status: cause.getStatus(), retryable: cause.retryable };
    if (docsUrl) this.extensions.docsUrl = docsUrl;
  }
}
