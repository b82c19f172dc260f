import { HttpException } from '@nestjs/common';

/** An error answer with a `code` that clients can branch on. */
export class ApiError extends HttpException {
  constructor(statusCode: number, code: string, message: string) {
    super({ statusCode, code, message }, statusCode);
  }
}

/** The key has expired here, but the processor remembers it and moved no new money. */
export class AlreadyRecordedError extends ApiError {
  constructor(record: string) {
    super(409, 'already_recorded', `This Idempotency-Key already made ${record}. Use a new key.`);
  }
}
