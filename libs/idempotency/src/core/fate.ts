import { isRetryable } from './exception.js';
import type { Execution } from './execution.js';
import { logError } from './log.js';
import type { Failure } from './options.js';
import type { Answer } from './store.js';

const TRY_AGAIN = new Set([408, 425, 429, 503]);

/** How a transport's work ended. */
export interface Ending {
  /** `interrupted`: the answer is not the handler's, which may still be at work. */
  how: 'returned' | 'threw' | 'never started' | 'interrupted';
  /** Absent for a failure that the transport does not store. */
  answer?: Answer;
  error?: unknown;
}

type Fate =
  /** Keep the writes and store the answer. */
  | 'commit'
  /** Undo the writes and store the answer. */
  | 'store failure'
  /** Undo the writes and let the key run again. */
  | 'release'
  /** The same, but only where the store can undo what the handler has done or may yet do. */
  | 'abandon';

export type StoreIf = (failure: Failure) => boolean;

/** The table of outcomes in docs/transactions.md. */
export function fateOf(ending: Ending, execution: Execution, storeIf?: StoreIf): Fate {
  const { how, answer, error } = ending;
  if (how === 'interrupted') return 'abandon';
  if (!answer || how === 'never started') return 'release';
  const { status } = answer;
  // A success is always final: undoing its writes would make it a lie.
  if (how === 'returned' && status < 400) return 'commit';
  if (TRY_AGAIN.has(status) || isRetryable(error)) return 'release';

  const isVerdict = status >= 400 && status < 500;
  // Another system may have acted on the key that it was sent, and only a retry can finish that.
  const isFinalByDefault = isVerdict || !execution.tookKey;
  if (!(ask(storeIf, { status, error }) ?? isFinalByDefault)) return 'release';
  if (how === 'returned' && isVerdict) return 'commit';
  const { unitOfWork } = execution;
  return (isVerdict ? unitOfWork?.isLost : unitOfWork?.isTransient(error))
    ? 'release'
    : 'store failure';
}

function ask(storeIf: StoreIf | undefined, failure: Failure): boolean | undefined {
  try {
    return storeIf?.(failure);
  } catch (error) {
    logError('storeIf failed, so the default applies', error);
    return undefined;
  }
}
