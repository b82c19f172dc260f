import { HttpException } from '@nestjs/common';
import { IdempotencyException, isRetryable, messageOf, stepsChanged } from './exception.js';
import type { Execution } from './execution.js';
import { logError } from './log.js';
import type { Failure } from './options.js';
import type { Answer } from './store.js';

export const TRY_AGAIN = new Set([408, 425, 429, 503]);

export const JSON_HEADERS = { 'content-type': 'application/json; charset=utf-8' };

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

/** Throws in place of an ending that would hide a broken rule, or tell a client to drop its key. */
export function assertMayStand({ how, answer, error }: Ending, execution: Execution): void {
  if (how === 'interrupted' || isRetryable(error)) return;
  if (execution.refusal) throw execution.refusal;
  // A shared queue can throw one request's refusal at another.
  if (error instanceof IdempotencyException && error.code === 'idempotency_misuse') throw error;

  const status = answer?.status ?? statusOf(error);
  if (execution.handler === 'pending' && execution.steps?.hasBegun && (status ?? 400) < 500) {
    throw stepsChanged('began a step, and a pipe or an interceptor turned this one away', error);
  }
  const doubt =
    status !== undefined && isClientError(status) && doubtAbout(status, error, execution);
  if (!doubt) return;
  const reason = `A ${status} followed ${doubt}, whose outcome is unknown: ${messageOf(error ?? 'it was returned')}`;
  throw new IdempotencyException('idempotency_step_unfinished', reason, error);
}

/** Throws in place of a 4xx that is not stored, where the operation may yet succeed by itself. */
export function assertNotFinal({ answer, error }: Ending, { steps }: Execution): void {
  const status = answer?.status ?? 500;
  if (!steps?.method || !steps.hasBegun || !isClientError(status) || TRY_AGAIN.has(status)) return;
  // Resuming would only give its route the same result again.
  if (steps.method.answer?.status === 200 && !steps.method.answer.headers.undos) return;
  const reason = `A ${status} was not stored, and @Resumable("${steps.method.name}") will be resumed.`;
  throw new IdempotencyException('idempotency_step_unfinished', reason, error);
}

/** Whether an error is a verdict on the request, where no filter turns it into an answer. */
export function isFinal(error: unknown, execution: Execution): boolean {
  const status = statusOf(error) ?? 500;
  if (status !== 402 && !(error instanceof HttpException)) return false;
  const mayPass = TRY_AGAIN.has(status) || isRetryable(error);
  return isClientError(status) && !mayPass && !doubtAbout(status, error, execution);
}

/** Off HTTP, an interceptor often turns the handler's 4xx into the transport's error, which has no status. */
export function withFinalFailure(ending: Ending, execution: Execution): Ending {
  if (ending.answer || !execution.steps?.keepsFailure) return ending;
  const error = statusOf(ending.error) === undefined ? execution.handlerError : ending.error;
  return isFinal(error, execution) ? { ...ending, answer: answerOf(error) } : ending;
}

/** What is stored of a final error. It is what Nest would answer. */
export function answerOf(error: unknown): Answer {
  const status = statusOf(error)!;
  const response = error instanceof HttpException ? error.getResponse() : messageOf(error);
  const body = typeof response === 'string' ? { statusCode: status, message: response } : response;
  return { status, headers: JSON_HEADERS, body: Buffer.from(JSON.stringify(body)) };
}

export function errorOf({ status, body }: Answer, cause?: unknown): HttpException {
  try {
    return new HttpException(JSON.parse(body.toString()) as object, status, { cause });
  } catch {
    return new HttpException(body.toString(), status, { cause });
  }
}

/** Names the call that may have taken effect in spite of this 4xx. A 409 often means "still running". */
function doubtAbout(status: number, error: unknown, execution: Execution): string | undefined {
  if (status === 402) return undefined;
  const isDeliberate = error instanceof HttpException;
  const step = execution.steps?.unknownStep;
  if (step && !(isDeliberate && status !== 409 && step.isFirstTry))
    return `the step "${step.name}"`;
  const isForeign = !isDeliberate && error !== undefined;
  return isForeign && execution.tookDerivedKey ? 'a call with a key from deriveKey()' : undefined;
}

/** Nest 10 and 11 answer with the `statusCode` of any error, such as an SDK's. */
function statusOf(error: unknown): number | undefined {
  if (error instanceof HttpException) return error.getStatus();
  const { statusCode } = Object(error) as { statusCode?: unknown };
  return typeof statusCode === 'number' ? statusCode : undefined;
}

export function isClientError(status: number): boolean {
  return status >= 400 && status < 500;
}

/** The table of outcomes in docs/transactions.md. */
export function fateOf(ending: Ending, execution: Execution, storeIf?: StoreIf): Fate {
  const { how, answer, error } = ending;
  if (how === 'interrupted') return 'abandon';
  if (!answer || how === 'never started') return 'release';
  const { status } = answer;
  // A success is always final: undoing its writes would make it a lie.
  if (how === 'returned' && status < 400) return 'commit';
  if (TRY_AGAIN.has(status) || isRetryable(error)) return 'release';

  const isVerdict = isClientError(status);
  // Another system may have acted on the key that it was sent, and only a retry can finish that.
  const isFinalByDefault = isVerdict || !execution.tookKey;
  if (!(ask(storeIf, { status, error }) ?? isFinalByDefault)) return 'release';
  if (how === 'returned' && isVerdict) return 'commit';
  const { unitOfWork } = execution;
  if (unitOfWork?.isFailureFinal === false) return 'release';
  return !isVerdict && unitOfWork?.isTransient(error) ? 'release' : 'store failure';
}

function ask(storeIf: StoreIf | undefined, failure: Failure): boolean | undefined {
  try {
    return storeIf?.(failure);
  } catch (error) {
    logError('storeIf failed, so the default applies', error);
    return undefined;
  }
}
