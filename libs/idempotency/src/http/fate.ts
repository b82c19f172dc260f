import type { Execution } from '../core/execution.js';
import { logError } from '../core/log.js';
import type { Route } from './route.js';

const TRY_AGAIN = new Set([408, 425, 429, 503]);

export type Fate =
  /** Keep the writes and store the answer. */
  | 'commit'
  /** Undo the writes and store the answer. */
  | 'store failure'
  /** Undo the writes and let the key run again. */
  | 'release'
  /** The answer is not the handler's, which is still at work. */
  | 'interrupted';

export interface Circumstances {
  status: number;
  /** What the interceptor chain did, if it has finished. */
  chain: 'running' | 'returned' | 'threw';
  error: unknown;
  /** The answer was ended by code that runs within this request's execution. */
  endedInScope: boolean;
}

/** The table of outcomes in docs/transactions.md. */
export function fateOf(route: Route, execution: Execution, circumstances: Circumstances): Fate {
  const { status, chain, error } = circumstances;
  if (isInterruption(route, execution, circumstances)) return 'interrupted';
  const threw = chain === 'threw' || execution.handler === 'threw';
  // A success is always final: undoing its writes would make it a lie.
  if (!threw && status < 400) return 'commit';
  if (execution.handler === 'pending' || TRY_AGAIN.has(status)) return 'release';
  if (!isFinal(route, status, error)) return 'release';
  if (!threw && status < 500) return 'commit';
  return execution.isTransient(error) ? 'release' : 'store failure';
}

function isInterruption(
  route: Route,
  { handler }: Execution,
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

function isFinal({ options }: Route, status: number, error: unknown): boolean {
  try {
    return options.storeIf?.({ status, error }) ?? true;
  } catch (failure) {
    logError('storeIf failed, so the answer is stored', failure);
    return true;
  }
}
