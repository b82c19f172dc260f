import { from, isObservable, lastValueFrom, toArray } from 'rxjs';
import { IdempotencyException } from './exception.js';
import { Execution } from './execution.js';

type Method = (this: unknown, ...args: unknown[]) => unknown;

/** Runs `work` as the execution's handler, recording when it begins and how it ends. */
export async function runAsHandler<T>(execution: Execution, work: () => T): Promise<Awaited<T>> {
  // A slow pipe can outlast the claim, and the handler never runs without one.
  if (!execution.holdsClaim) throw new IdempotencyException('idempotency_timeout');
  execution.handler = 'running';
  try {
    const result = await work();
    execution.handler = 'returned';
    return result;
  } catch (error) {
    execution.handler = 'threw';
    throw error;
  }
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
    const finished = runAsHandler(execution, async () => {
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
