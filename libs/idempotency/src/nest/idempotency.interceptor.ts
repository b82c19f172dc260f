import {
  type CallHandler,
  type ExecutionContext,
  Inject,
  Injectable,
  type NestInterceptor,
  type OnModuleInit,
  Optional,
} from '@nestjs/common';
import type { Observable } from 'rxjs';

export const PROTECTOR = Symbol('IdempotencyProtector');

export interface Protector {
  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown>;
  interceptLast(context: ExecutionContext, next: CallHandler): Observable<unknown>;
}

/** The link from a decorated class to the module of the app that it runs in. */
@Injectable()
export class IdempotencyInterceptor implements NestInterceptor, OnModuleInit {
  // Optional, so that a unit test can compile a decorated controller and call its methods.
  constructor(@Optional() @Inject(PROTECTOR) private readonly protector?: Protector) {}

  onModuleInit(): void {
    this.requireModule();
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    return this.requireModule().intercept(context, next);
  }

  protected requireModule(): Protector {
    if (this.protector) return this.protector;
    throw new Error(
      '@Idempotent() is in use, but the app does not import IdempotencyModule.forRoot().',
    );
  }
}

/** Ends every protected chain, just before the pipes and the handler. */
@Injectable()
export class LastInterceptor extends IdempotencyInterceptor {
  override intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    return this.requireModule().interceptLast(context, next);
  }
}
