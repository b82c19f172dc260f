import { HttpException } from '@nestjs/common';

/** An error answer with a `code` that clients can branch on. */
export class ApiError extends HttpException {
  constructor(statusCode: number, code: string, message: string) {
    super({ statusCode, code, message }, statusCode);
  }
}
