import {
  Injectable,
  type CanActivate,
  type ExecutionContext,
  type RawBodyRequest,
} from '@nestjs/common';
import type { Request } from 'express';
import { ApiError } from '../api-error.js';
import { Config } from '../config.js';
import { isSigned, SIGNATURE_HEADER } from './signature.js';

/** A guard, so that an unsigned request can neither claim an event id nor read a stored answer. */
@Injectable()
export class SignatureGuard implements CanActivate {
  constructor(private readonly config: Config) {}

  canActivate(context: ExecutionContext): boolean {
    const secret = this.config.webhookSecret;
    if (!secret) throw new ApiError(503, 'webhooks_disabled', 'Set PROCESSOR_WEBHOOK_SECRET.');
    const request = context.switchToHttp().getRequest<RawBodyRequest<Request>>();
    if (
      !request.rawBody ||
      !isSigned(secret, request.rawBody, request.get(SIGNATURE_HEADER) ?? '')
    ) {
      throw new ApiError(401, 'signature_invalid', `${SIGNATURE_HEADER} is missing, wrong or old.`);
    }
    return true;
  }
}
