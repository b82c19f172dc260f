import {
  Body,
  type CallHandler,
  Controller,
  type ExecutionContext,
  Injectable,
  type NestInterceptor,
  Post,
} from '@nestjs/common';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import type { Observable } from 'rxjs';
import { DataSource } from 'typeorm';

interface SignedIn {
  user: { accountId: string };
}

interface TenantRequest {
  user: { id: string };
  headers: { 'x-tenant': string };
}

export const imports = [
  IdempotencyModule.forRoot({
    clientId: (context) => context.switchToHttp().getRequest<SignedIn>().user.accountId,
  }),

  IdempotencyModule.forRoot({
    clientId: (context) => {
      const { headers, user } = context.switchToHttp().getRequest<TenantRequest>();
      return [headers['x-tenant'], user.id];
    },
  }),
];

@Injectable()
export class TenantInterceptor implements NestInterceptor {
  constructor(private readonly dataSource: DataSource) {}

  async intercept(context: ExecutionContext, next: CallHandler): Promise<Observable<unknown>> {
    const { headers } = context.switchToHttp().getRequest<TenantRequest>();
    await this.dataSource.query("SELECT set_config('app.tenant', $1, true)", [headers['x-tenant']]);
    return next.handle();
  }
}

interface Visitor {
  guestId?: string;
  user?: { id: string };
}

export function guestOrUser(context: ExecutionContext): string[] | string | undefined {
  const { guestId, user } = context.switchToHttp().getRequest<Visitor>();
  return guestId ? ['guest', guestId] : user?.id;
}

@Controller()
export class OrdersController {
  @Post('orders')
  @Idempotent({ clientId: guestOrUser })
  order(): { id: string } {
    return { id: crypto.randomUUID() };
  }
}

interface SignUp {
  email: string;
  password: string;
}

interface Tokens {
  accessToken: string;
  refreshToken: string;
}

@Controller()
export class AuthController {
  constructor(
    private readonly accounts: {
      create(dto: SignUp): Promise<{ id: string }>;
      rotate(refreshToken: string): Promise<Tokens>;
    },
  ) {}

  @Post('sign-up')
  @Idempotent({ consumer: 'sign-up', ttlMs: 10 * 60_000 })
  signUp(@Body() dto: SignUp): Promise<{ id: string }> {
    return this.accounts.create(dto);
  }

  @Post('refresh')
  @Idempotent({ consumer: 'refresh', ttlMs: 60_000 })
  refresh(@Body('refreshToken') refreshToken: string): Promise<Tokens> {
    return this.accounts.rotate(refreshToken);
  }
}
