import type { CallHandler } from '@nestjs/common';
import { from, isObservable, lastValueFrom, type Observable, toArray } from 'rxjs';
import { Execution } from '../core/execution.js';

type Method = (this: unknown, ...args: unknown[]) => unknown;

const RESULT = Symbol('result');

type Chain<T> = Observable<T> & { [RESULT]?: Promise<T> };

/** What the last interceptor of a chain does. It restores the scope if another has lost it. */
export function asAttempt<T>(execution: Execution, next: CallHandler<T>): Observable<T> {
  const result = execution.attempt(() => lastValueFrom(next.handle()));
  const chain: Chain<T> = from(result);
  chain[RESULT] = result;
  return chain;
}

/** What the first one waits for. Where it is also the last, nothing needs to subscribe. */
export function resultOf<T>(chain: Chain<T>): Promise<T> {
  return chain[RESULT] ?? lastValueFrom(chain);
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
    const isMessage = execution.origin.source === 'message';
    let stream = false;
    const finished = execution.asHandler(async () => {
      const result = await method.apply(this, args);
      if (!isObservable(result)) return result;
      // Subscribed here, it runs to its end even if Nest unsubscribes because the client hung up.
      stream = isMessage;
      return lastValueFrom(stream ? result.pipe(toArray()) : result);
    });
    if (!isMessage) return finished;
    // Every value of a message handler's Observable is a reply; HTTP sends only the last.
    return finished.then((result) => (stream ? from(result as unknown[]) : result));
  };
}
