import type { CallHandler } from '@nestjs/common';
import { from, isObservable, lastValueFrom, type Observable, toArray } from 'rxjs';
import { Execution } from '../core/execution.js';

type Method = (this: unknown, ...args: unknown[]) => unknown;

/** What the last interceptor of a chain does. It restores the scope if another has lost it. */
export function asAttempt<T>(execution: Execution, next: CallHandler<T>): Observable<T> {
  return from(execution.attempt(() => lastValueFrom(next.handle())));
}

/**
 * Wraps a controller method. An interceptor alone cannot tell a pipe's rejection from the handler's,
 * or see that the handler is still running after a timeout.
 */
export function watched(method: Method, isHandlerOf: (execution: Execution) => boolean): Method {
  return function (...args) {
    const execution = Execution.current();
    if (!execution || execution.handler === 'running' || !isHandlerOf(execution)) {
      return method.apply(this, args);
    }
    let stream = false;
    const finished = execution.asHandler(async () => {
      const result = await method.apply(this, args);
      if (!isObservable(result)) return result;
      // Subscribed here, it runs to its end even if Nest unsubscribes because the client hung up.
      stream = execution.origin.source === 'message';
      return lastValueFrom(stream ? result.pipe(toArray()) : result);
    });
    // Every value of a message handler's Observable is a reply; HTTP sends only the last.
    return finished.then((result) => (stream ? from(result as unknown[]) : result));
  };
}
