import type { Execution } from '../../core/execution.js';
import type { Ending } from '../../core/fate.js';
import type { Route } from '../route.js';

export interface Circumstances {
  status: number;
  /** What the interceptor chain did, if it has finished. */
  chain: 'running' | 'returned' | 'threw';
  /** The answer was ended by code that runs within this request's execution. */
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
  // Such a handler may return first and answer from a callback, even one that lost the scope.
  if (route.answersItself && handler !== 'pending') return !endedInScope && status >= 400;
  if (handler !== 'running') return chain === 'running' && !endedInScope;
  if (chain === 'returned') return true;
  return route.takesResponse ? !endedInScope && status >= 400 : !endedInScope || status >= 400;
}
