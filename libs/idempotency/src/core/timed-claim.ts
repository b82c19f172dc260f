import { ignore } from './async.js';
import { asRefusal, IdempotencyException, storeIsAway } from './exception.js';
import type { Execution } from './execution.js';
import type { Claim, ClaimRequest, IdempotencyStore, NewRecord } from './store.js';

/** Resolves to the right to run the key, or to the record that is there. Waits for another owner. */
export async function claimKey(
  execution: Execution,
  store: IdempotencyStore,
): Promise<TimedClaim | NewRecord> {
  const { engine, id, unitOfWork, limits, outer } = execution;
  const { ttlMs, timeoutMs, waitMs } = limits;
  // A run() inside running work belongs to that work, which has been let in already.
  const isInner = execution.origin.source === 'run' && outer?.phase === 'running';
  if (engine.stopping.aborted && !isInner) throw shuttingDown();

  const request = { id, ttlMs, timeoutMs, patienceMs: timeoutMs, unitOfWork };
  engine.activity.begin();
  try {
    const { result, waitedMs } = await engine.waitingRoom.admit(store, request, waitMs);
    execution.waitedMs = waitedMs;
    if (result.state === 'finished') return result.record;
    if (result.state === 'in_flight') throw new IdempotencyException('idempotency_key_in_flight');
    if (result.state === 'unknown') throw new IdempotencyException('idempotency_outcome_unknown');

    // Only now is it known to be new work, so a busy instance still replays.
    const isCounted = !isInner && !engine.stopping.aborted && engine.inFlight.enter(id?.clientId);
    const timedClaim = new TimedClaim(execution, result.claim, request, isCounted);
    if (isInner || isCounted) return timedClaim;
    const busiest = engine.inFlight.describeBusiest();
    await timedClaim.giveUp(false);
    if (engine.stopping.aborted) throw shuttingDown();
    const reason = `There is no room under maxInFlight (${engine.inFlight.max}) for this client. ${busiest}`;
    throw new IdempotencyException('idempotency_unavailable', reason);
  } catch (error) {
    return storeIsAway(error);
  } finally {
    engine.activity.end();
  }
}

function shuttingDown(): IdempotencyException {
  return new IdempotencyException('idempotency_unavailable', 'The app is shutting down.');
}

/** A claim for as long as it is held, which is `timeoutMs` at most. */
export class TimedClaim {
  hasExpired = false;
  private isOver = false;
  private readonly timer: NodeJS.Timeout;
  /** Rejects what `inTime` is waiting for. */
  private interrupt: (error: Error) => void = ignore;

  constructor(
    private readonly execution: Execution,
    readonly claim: Claim,
    private readonly request: ClaimRequest,
    private readonly isCounted: boolean,
  ) {
    execution.engine.activity.begin();
    this.timer = setTimeout(() => this.expire(), request.timeoutMs);
  }

  inTime<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      this.interrupt = reject;
      work.then(resolve, reject);
    });
  }

  async finish(fate: 'commit' | 'store failure', record: NewRecord): Promise<void> {
    const { claim } = this;
    try {
      await this.inTime(fate === 'commit' ? claim.commit(record) : claim.commitFailure(record));
    } catch (error) {
      throw asRefusal('The answer could not be stored', error);
    } finally {
      this.end();
    }
  }

  /** Ends with nothing stored, unless it has ended already. */
  async giveUp(mayHaveEffects: boolean): Promise<void> {
    if (this.isOver) return;
    await this.inTime(mayHaveEffects ? this.claim.abandon() : this.claim.release()).catch(ignore);
    this.end();
  }

  private expire(): void {
    this.hasExpired = true;
    void this.claim.abandon();
    this.end();
    const reason = `The work was still unfinished after timeoutMs (${this.request.timeoutMs} ms).`;
    this.interrupt(new IdempotencyException('idempotency_timeout', reason));
  }

  private end(): void {
    if (this.isOver) return;
    this.isOver = true;
    const { waitingRoom, inFlight, activity } = this.execution.engine;
    clearTimeout(this.timer);
    waitingRoom.leave(this.request);
    const leave = (): void => void (this.isCounted && inFlight.leave(this.request.id?.clientId));
    if (this.claim.lingering) void this.claim.lingering.then(leave);
    else leave();
    // A turn later the callbacks have started, and the answer has left or counts as activity itself.
    setImmediate(() => activity.end());
  }
}
