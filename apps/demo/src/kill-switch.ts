import {
  Injectable,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import type { Request } from 'express';
import { IdempotencyService } from 'nestjs-idempotency-keys';
import { tap, type Observable } from 'rxjs';
import { DIE_AT, type Boundary } from './boundaries.js';

/** Kills the process at the boundary that a request names. No other request may run meanwhile. */
@Injectable()
export class KillSwitch implements NestInterceptor {
  constructor(private readonly idempotency: IdempotencyService) {}

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const request = context.switchToHttp().getRequest<Request>();
    const fatal = request.get(DIE_AT);
    if (!fatal) return next.handle();

    const pass = (boundary: Boundary): void => {
      if (boundary === fatal) process.kill(process.pid, 'SIGKILL');
    };
    this.watchSteps(pass);
    // The answer leaves only once it has committed.
    request.socket.write = () => (pass('after the answer commits'), true);
    return next.handle().pipe(tap(() => pass('before the answer commits')));
  }

  private watchSteps(pass: (boundary: Boundary) => void): void {
    const step = this.idempotency.step.bind(this.idempotency);
    let steps = 0;
    this.idempotency.step = async (name, work, { undo } = {}) => {
      const part = steps++ === 0 ? 'save' : 'call';
      const result = await step(
        name,
        async (context) => {
          if (part === 'call') pass('before the call is made');
          const value = await work(context);
          pass(`before the ${part} commits`);
          return value;
        },
        {
          undo: undo && (async (...args) => (await undo(...args), pass('before the undo commits'))),
        },
      );
      pass(`after the ${part} commits`);
      return result;
    };
  }
}
