import type { Execution } from '../../core/execution.js';
import type { Ending } from '../../core/fate.js';
import type { Route } from '../route.js';

export interface Circumstances {
  status: number;
  /** What the interceptor chain did, if it has finished. */
  chain: 'running' | 'returned' | 'threw';
  /** The answer was ended in the handler's async context, and so not by middleware or a filter. */
  endedInScope: boolean;
}

/** Anything can end an HTTP answer, such as a timeout in middleware. This tells whose it is. */
export function howItEnded(
  route: Route,
  { handler }: Execution,
  circumstances: Circumstances,
): Ending['how'] {
  if (isInterruption(route, handler, circumstances)) return 'interrupted';
  const threw = circumstances.chain === 'threw' || handler === 'threw';
  // An interceptor may answer a success in the handler's place.
  if (handler === 'pending' && (threw || circumstances.status >= 400)) return 'never started';
  return threw ? 'threw' : 'returned';
}

function isInterruption(
  route: Route,
  handler: Execution['handler'],
  circumstances: Circumstances,
): boolean {
  const { status, chain, endedInScope } = circumstances;
  if (chain === 'threw') return handler === 'running';
  // Such a handler may return first and answer from a callback, even one that lost the async context.
  if (route.answersItself && handler !== 'pending') return !endedInScope && status >= 400;
  // Nest has no result to send yet, so an answer from outside the handler's context is another's.
  if (handler !== 'running') return chain === 'running' && !endedInScope;
  // An interceptor, such as a timeout, has returned while the handler still runs.
  if (chain === 'returned') return true;
  return route.takesResponse ? !endedInScope && status >= 400 : !endedInScope || status >= 400;
}
