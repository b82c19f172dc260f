import { Catch, type ArgumentsHost, type ExceptionFilter } from '@nestjs/common';
import type { Response } from 'express';
import { ProcessorError } from './processor.types.js';

/**
 * Answers with the processor's own status, as Nest 10 and 11 do for any error that has one. A 409
 * would tell the client to give up on a charge that may succeed, so the library sends a 503 for it.
 */
@Catch(ProcessorError)
export class ProcessorErrorFilter implements ExceptionFilter {
  catch({ statusCode, code, message }: ProcessorError, host: ArgumentsHost): void {
    const response = host.switchToHttp().getResponse<Response>();
    response.status(statusCode).json({ statusCode, code, message });
  }
}
