import {
  createParamDecorator,
  Injectable,
  Logger,
  type CanActivate,
  type ExecutionContext,
} from '@nestjs/common';
import type { Request } from 'express';
import { DataSource } from 'typeorm';
import { ApiError } from '../api-error.js';
import { hashApiKey, Merchant } from './merchant.entity.js';

type MerchantRequest = Request & { user: Merchant };

// Spares most requests a query, so that a replay need not wait for a pooled connection. It is also
// how long a key that has been deleted goes on working.
const REMEMBER_MS = 1_000;

/** Sets `request.user`, whose `id` is the scope of the merchant's idempotency keys. */
@Injectable()
export class ApiKeyGuard implements CanActivate {
  private readonly logger = new Logger(ApiKeyGuard.name);
  private readonly recent = new Map<string, Merchant>();

  constructor(private readonly dataSource: DataSource) {}

  async canActivate(context: ExecutionContext): Promise<boolean> {
    const request = context.switchToHttp().getRequest<MerchantRequest>();
    const apiKey = /^Bearer +(\S+)$/i.exec(request.headers.authorization ?? '')?.[1];
    const merchant = apiKey && (this.recent.get(apiKey) ?? (await this.findMerchant(apiKey)));
    if (!merchant) {
      throw new ApiError(
        401,
        'api_key_invalid',
        'Send a valid key: "Authorization: Bearer <key>".',
      );
    }
    request.user = merchant;
    return true;
  }

  private async findMerchant(apiKey: string): Promise<Merchant | null> {
    try {
      const where = { apiKeyHash: hashApiKey(apiKey) };
      const merchant = await this.dataSource.manager.findOneBy(Merchant, where);
      if (merchant) {
        this.recent.set(apiKey, merchant);
        setTimeout(() => this.recent.delete(apiKey), REMEMBER_MS).unref();
      }
      return merchant;
    } catch (error) {
      this.logger.error(`Could not look up an API key: ${String(error)}`);
      throw new ApiError(503, 'database_unavailable', 'Try again with the same Idempotency-Key.');
    }
  }
}

export const MerchantId = createParamDecorator(
  (_: unknown, context: ExecutionContext): string =>
    context.switchToHttp().getRequest<MerchantRequest>().user.id,
);
