import type { Engine } from './engine.js';
import { asRefusal, IdempotencyException } from './exception.js';
import { Execution } from './execution.js';
import { assertMayStand, type Ending, fateOf, type StoreIf } from './fate.js';
import { assertSameRequest, type Comparison, KeyReused } from './key-reuse.js';
import type { Limits } from './limits.js';
import { contained, logError, logger } from './log.js';
import { type Origin, type OutcomeType, refusalType } from './outcome.js';
import { leaveScopes } from './scope.js';
import { Steps } from './steps.js';
import type { Answer, RecordId } from './store.js';
import { claimKey, type TimedClaim } from './timed-claim.js';

export interface Identity extends Comparison {
  /** Absent for a request without a key: it runs, and nothing is stored. */
  id: RecordId | undefined;
}

/** What a transport reports at the moment when it happens, which is before `run` can settle. */
export interface JobListener {
  /** The handler has answered, so what starts from now on is no part of the work. */
  onAnswered(): void;
  /** An error is on its way to the app's filters, which may write to a row that the work has locked. */
  onFailed(): void;
}

/** What a transport gives to `execute`. */
export interface Job {
  readonly origin: Origin;
  readonly limits: Limits;
  readonly storeIf?: StoreIf;
  listen?(listener: JobListener): void;
  identify(execution: Execution): Identity | Promise<Identity>;
  run(execution: Execution): Promise<Ending>;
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
    const { timeoutMs, isolationLevel } = limits;
    const mayJoin = origin.source === 'run';
    const unitOfWork = store.begin?.({ timeoutMs, isolationLevel, mayJoin });
    execution.unitOfWork = unitOfWork;
    job.listen?.({ onAnswered: () => unitOfWork?.close(), onFailed: () => unitOfWork?.undo() });
    const identity = await job.identify(execution);
    const { id, fingerprint } = identity;
    execution.id = id;

    // Claim the key, or replay what is stored under it.
    const found = await claimKey(execution, store).catch(storeIsAway);
    if ('answer' in found) {
      unitOfWork?.discard();
      const record = engine.vault.open(id!, found);
      assertSameRequest(identity, record.fingerprint, found.createdAt);
      const type = execution.waitedMs > 0 ? 'waited' : 'replayed';
      return report(execution, { type, stored: false, answer: record.answer });
    }
    timedClaim = found;
    const log = timedClaim.claim.steps;
    const steps = log && id && new Steps(execution, id, identity, log);
    execution.steps = steps;

    // Run the work, and learn whether its writes can be kept.
    execution.phase = 'running';
    let ending = await timedClaim.inTime(job.run(execution));
    assertMayStand(ending, execution);
    let fate = fateOf(ending, execution, job.storeIf);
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

    // Store the answer, or let the key go.
    const { answer, error } = ending;
    if (fate === 'release' || fate === 'abandon') {
      execution.phase = 'failed';
      await timedClaim.giveUp(fate === 'abandon' || outlivesRefusal(execution, error));
      return report(execution, { type: 'failed', stored: false, answer, error });
    }
    steps?.assertAllPassed();
    const record = { fingerprint, answer: answer! };
    execution.phase = fate === 'commit' ? 'committing' : 'failed';
    await timedClaim.finish(fate, id ? engine.vault.seal(id, record) : record);
    if (fate === 'commit') execution.committed();
    if (steps?.unknownStep && answer!.status < 400) {
      const { name, key } = steps.unknownStep;
      logger.warn(
        `${origin.operation} succeeded, but the outcome of its step ${JSON.stringify(name)} is unknown. That step's key is ${key}.`,
      );
    }
    const type = fate === 'commit' ? 'executed' : 'failed';
    return report(execution, { type, stored: !!id, answer, error });
  } catch (error) {
    // Refused, timed out, or not certainly committed: nothing is known to be stored.
    const type = execution.phase === 'claiming' ? refusalType(error) : 'failed';
    execution.phase = 'failed';
    if (timedClaim) await timedClaim.giveUp(outlivesRefusal(execution, error));
    else execution.unitOfWork?.discard();
    return report(execution, { type, stored: false, answer: await job.answerTo?.(error), error });
  }
}

function storeIsAway(error: unknown): never {
  throw asRefusal('The store is unavailable', error);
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
