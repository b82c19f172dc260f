import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { map } from 'rxjs';

/** Wraps every HTTP answer, and numbers the requests that it sees. */
export class EnvelopeInterceptor implements NestInterceptor {
  private seen = 0;

  intercept(context: ExecutionContext, next: CallHandler) {
    if (context.getType() !== 'http') return next.handle();
    const seen = ++this.seen;
    return next.handle().pipe(map((data) => ({ data, seen })));
  }
}
