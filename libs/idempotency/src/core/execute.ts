import { nextBatch } from './async.js';
import type { Engine } from './engine.js';
import { IdempotencyException, storeIsAway } from './exception.js';
import { Execution } from './execution.js';
import {
  assertMayStand,
  assertNotFinal,
  type Ending,
  fateOf,
  type StoreIf,
  withFinalFailure,
} from './fate.js';
import { Journal } from './journal.js';
import { assertSameRequest, type Comparison, KeyReused } from './key-reuse.js';
import type { Limits } from './limits.js';
import { contained, logError, logger } from './log.js';
import { type FinalAnswer, Notes } from './notes.js';
import { type Origin, type OutcomeType, refusalType } from './outcome.js';
import { leaveScopes } from './scope.js';
import { Steps } from './steps.js';
import type { Answer, NewRecord, RecordId, StoredOperation } from './store.js';
import { claimKey, type TimedClaim } from './timed-claim.js';
import type { Terms } from './unit-of-work.js';

export interface Identity extends Comparison {
  /** Absent for a request without a key: it runs, and nothing is stored. */
  id: RecordId | undefined;
}

/** What a transport reports at the moment when it happens, which is before `run` can settle. */
export interface JobListener {
  /** The handler has answered, so what starts from now on is no part of the work. */
  onAnswered(isSuccess: boolean): void;
  /** An error is on its way to the app's filters, which may write to a row that the work has locked. */
  onFailed(): void;
}

/** What a transport gives to `execute`. */
export interface Job {
  readonly origin: Origin;
  readonly limits: Limits;
  readonly storeIf?: StoreIf;
  readonly settings?: Terms['settings'];
  listen?(listener: JobListener): void;
  identify(execution: Execution): Identity | Promise<Identity>;
  /** `begun` is what earlier attempts have left unfinished. */
  run(execution: Execution, begun?: StoredOperation): Promise<Ending>;
  /** Turns an error into the answer that the caller will get. Never rejects. */
  answerTo?(error: unknown): Promise<Answer>;
}

export interface Result {
  type: OutcomeType;
  /** Whether this execution stored a record. */
  stored: boolean;
  answer?: Answer;
  error?: unknown;
}

/** The whole life of a request, a message, a mutation or a `run()` call. It never rejects. */
export async function execute(engine: Engine, job: Job): Promise<Result> {
  const { origin, limits } = job;
  const execution = new Execution(engine, origin, limits);
  let timedClaim: TimedClaim | undefined;
  try {
    // Who is asking? Nothing is held yet.
    const store = await engine.store().catch(storeIsAway);
    if (origin.source === 'http') execution.batchTurns = store.batchTurns;
    if (execution.batchTurns) await nextBatch(execution.batchTurns);
    const { timeoutMs, isolationLevel } = limits;
    const mayJoin = origin.source === 'run';
    const unitOfWork = store.begin?.({
      timeoutMs,
      isolationLevel,
      mayJoin,
      settings: job.settings,
    });
    execution.unitOfWork = unitOfWork;
    job.listen?.({
      onAnswered: (isSuccess) => unitOfWork?.close(isSuccess),
      onFailed: () => unitOfWork?.undo(),
    });
    const identity = await job.identify(execution);
    const { id, fingerprint } = identity;
    execution.id = id;

    // Claim the key, or replay what is stored under it.
    const found = await claimKey(execution, store);
    if ('answer' in found) {
      unitOfWork?.discard();
      const record = new Notes(engine.vault, id!).openRecord(found);
      assertSameRequest(identity, record.fingerprint, found.createdAt);
      // Only a nested run() is given a method's answer, and it cannot run that method's route.
      if (record.method) throw new IdempotencyException('idempotency_outcome_unknown');
      const type = execution.waitedMs > 0 ? 'waited' : 'replayed';
      return report(execution, { type, stored: false, answer: record.answer });
    }
    timedClaim = found;
    const { claim } = timedClaim;
    execution.takeLock = claim.lock?.bind(claim);
    const log = claim.steps;
    const hasSteps = log && id && origin.source !== 'settle';
    const steps = hasSteps
      ? new Steps(execution, new Journal(execution, id, identity, log))
      : undefined;
    execution.steps = steps;

    // Run the work, and learn whether its writes can be kept.
    execution.phase = 'running';
    let ending = await timedClaim.inTime(job.run(execution, log?.begun));
    assertMayStand(ending, execution);
    ending = withFinalFailure(ending, execution);
    const earlier = ending.how === 'interrupted' ? undefined : steps?.earlierFailure;
    let fate = earlier ? 'store failure' : fateOf(ending, execution, job.storeIf);
    if (fate === 'commit' && unitOfWork) {
      try {
        await timedClaim.inTime(unitOfWork.prepare());
      } catch (error) {
        if (!job.answerTo || timedClaim.hasExpired) throw error;
        unitOfWork.undo();
        ending = { how: 'threw', error, answer: await timedClaim.inTime(job.answerTo(error)) };
        fate = fateOf(ending, execution, job.storeIf);
      }
    }

    // Store the answer, or let the key go. A method's final failure is kept even if its route's is not.
    const { answer, error } = ending;
    const kept = fate === 'release' && unitOfWork?.isFailureFinal !== false && steps?.methodFailure;
    if (kept) fate = 'store failure';
    if (fate === 'release' || fate === 'abandon') {
      if (fate === 'release') assertNotFinal(ending, execution);
      execution.phase = 'failed';
      await timedClaim.giveUp(fate === 'abandon' || outlivesRefusal(execution, error));
      return report(execution, { type: 'failed', stored: false, answer, error });
    }
    const method = origin.source === 'resume' ? origin.operation : undefined;
    const final = earlier ?? { fingerprint, answer: answer!, method, ...kept };
    steps?.assertMayStore(final.answer.status);
    execution.phase = fate === 'commit' ? 'committing' : 'failed';
    if (steps?.mustUndo(final.answer.status)) {
      await steps.undos.run(timedClaim, final, fate === 'commit');
    }
    await timedClaim.finish(fate, recordOf(final, execution));
    if (fate === 'commit') execution.committed();
    if (final.answer.status < 400) warnOfUnknownStep(execution);
    const type = fate === 'commit' ? 'executed' : 'failed';
    const result = report(execution, {
      type,
      stored: !!id,
      answer: earlier?.answer ?? answer,
      error,
    });
    return earlier ? { ...result, type: 'replayed' } : result;
  } catch (error) {
    // Refused, timed out, or not certainly committed: nothing is known to be stored.
    const type = execution.phase === 'claiming' ? refusalType(error) : 'failed';
    execution.phase = 'failed';
    if (timedClaim) await timedClaim.giveUp(outlivesRefusal(execution, error));
    else execution.unitOfWork?.discard();
    return report(execution, { type, stored: false, answer: await job.answerTo?.(error), error });
  }
}

function recordOf(final: FinalAnswer, { engine, id, origin }: Execution): NewRecord {
  const { fingerprint, answer } = final;
  if (!id) return { fingerprint, answer };
  // Format 2 stored only successes off HTTP, each in its transport's own form.
  const isNewKind =
    final.method ||
    origin.source === 'settle' ||
    (origin.source !== 'http' && answer.status >= 400);
  return isNewKind
    ? new Notes(engine.vault, id).sealRecord(final)
    : engine.vault.seal(id, { fingerprint, answer });
}

function warnOfUnknownStep({ steps, origin }: Execution): void {
  if (!steps?.unknownStep) return;
  const { name, key } = steps.unknownStep;
  logger.warn(
    `${origin.operation} succeeded, but the outcome of its step ${JSON.stringify(name)} is ` +
      `unknown. That step's key is ${key}.`,
  );
}

/** A handler that has not failed has its effects, which a store without transactions keeps. */
function outlivesRefusal({ handler, origin }: Execution, error: unknown): boolean {
  if (handler !== 'returned') return handler === 'running';
  // On a route, an interceptor's own "try again" is the app's word that the handler may run again.
  return origin.source !== 'http' || error instanceof IdempotencyException;
}

function report(execution: Execution, result: Result): Result {
  const { engine, origin, id, startedAt, waitedMs } = execution;
  const { type, stored, error, answer } = result;
  execution.hasFailedForGood = !!answer && answer.status >= 400 && (stored || !error);
  // Nest logs no HttpException, and the client is not told the reason for a 5xx.
  if (error instanceof IdempotencyException && error.getStatus() >= 500) {
    const isRoutine = type === 'refused' && engine.stopping.aborted;
    if (!isRoutine) logError(`${origin.operation} ${error.code}`, error);
  }
  const reused = type === 'mismatched' && error instanceof KeyReused ? error : undefined;
  if (reused) {
    logger.warn(`${origin.operation} ${reused.code} ${JSON.stringify(id)}: ${reused.message}`);
  }
  const { onOutcome } = engine.options;
  if (!onOutcome) return result;
  const status = origin.source === 'http' ? answer?.status : undefined;
  const durationMs = performance.now() - startedAt;
  const outcome = { type, ...origin, ...id, durationMs, waitedMs, stored, error, status };
  if (reused) Object.assign(outcome, { firstUsedAt: reused.firstUsedAt });
  void leaveScopes(() => contained('onOutcome', () => onOutcome(outcome)));
  return result;
}
