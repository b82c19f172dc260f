import type { ServerResponse } from 'node:http';
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { from, mergeMap, type Observable, of } from 'rxjs';
import { type Deferred, deferred, nextBatch } from '../core/async.js';
import type { Engine } from '../core/engine.js';
import { IdempotencyException, messageOf } from '../core/exception.js';
import { execute, type Identity, type Job, type JobListener } from '../core/execute.js';
import { Execution } from '../core/execution.js';
import type { Ending, StoreIf } from '../core/fate.js';
import type { Limits } from '../core/limits.js';
import { logError } from '../core/log.js';
import type { Origin } from '../core/outcome.js';
import type { Answer } from '../core/store.js';
import { successWasUndone } from '../core/unit-of-work.js';
import { asAttempt, resultOf } from '../transport/handler-watch.js';
import { hasUnreadBody } from './request/request-fingerprint.js';
import { identifyRequest, NO_KEY } from './request/request-identity.js';
import { rawRequest } from './request/request.js';
import { howItEnded } from './response/ending.js';
import type { FastifyReply } from './response/fastify-buffer.js';
import { Responder } from './response/responder.js';
import type { BufferListener, HttpAnswer } from './response/response-buffer.js';
import type { Route } from './route.js';

/**
 * One HTTP request as a job for `execute`: it says who is asking, runs Nest's chain of interceptors,
 * pipes and handler, and tells how that ended. The responder holds the answer meanwhile.
 */
export class ProtectedRequest implements Job, BufferListener {
  readonly origin: Origin;
  readonly limits: Limits;
  readonly storeIf?: StoreIf;
  private readonly responder: Responder;
  private next!: CallHandler;
  private execution?: Execution;
  private listener?: JobListener;
  private hasAnswered = false;
  /** An upload's chain starts before its claim, and stops at the last interceptor until then. */
  private upload?: { isRead: Deferred<void>; mayRun: Deferred<boolean> };
  /** Resolves when an answer is whole. A failure after that starts another. */
  private ending = deferred<Ending>();

  constructor(
    private readonly engine: Engine,
    private readonly route: Route,
    private readonly context: ExecutionContext,
  ) {
    this.origin = { source: 'http', operation: route.label, context };
    this.limits = route.limits;
    this.storeIf = route.options.storeIf;
    const response = context.getArgByIndex<ServerResponse | FastifyReply>(1);
    if (('raw' in response ? response.raw : response).headersSent) this.refuseAsAnswered();
    // Node remembers the address once it is read. After a hang-up it would be gone, and with it the
    // app's trust in the host that a proxy has forwarded.
    void rawRequest(context.getArgByIndex(0)).socket?.remoteAddress;
    this.responder = new Responder(engine, route, context, this);
  }

  /** Called by the first interceptor of the chain. */
  first(next: CallHandler, onEnd: () => void): Observable<unknown> {
    this.next = next;
    void this.executeAndSend(onEnd);
    return from(this.responder.forNest);
  }

  /** Called by the last one, just before the pipes and the handler. */
  last(next: CallHandler): Observable<unknown> {
    const { handler, unitOfWork } = this.execution!;
    // An interceptor is trying again, after an error that came too late to change the answer.
    if (this.hasAnswered && handler !== 'pending') return of(undefined);
    // What the failed try has written or piped may name rows that are rolled back.
    if (unitOfWork && (handler === 'threw' || handler === 'running') && this.responder.hasBegun) {
      const reason = 'An interceptor tried the handler again after the answer had begun.';
      return of(this.fail(new IdempotencyException('idempotency_unavailable', reason)));
    }
    if (!this.upload) return asAttempt(this.execution!, next);
    this.upload.isRead.resolve();
    return from(this.upload.mayRun.promise).pipe(
      mergeMap((may) => (may ? asAttempt(this.execution!, next) : of(undefined))),
    );
  }

  listen(listener: JobListener): void {
    this.listener = listener;
  }

  identify(execution: Execution): Promise<Identity> {
    this.execution = execution;
    return hasUnreadBody(this.context.getArgByIndex(0))
      ? this.identifyUpload(execution)
      : identifyRequest(this.route, this.context);
  }

  run(execution: Execution): Promise<Ending> {
    const { isHolding } = this.responder;
    if (this.upload) this.upload.mayRun.resolve(!isHolding);
    else if (!isHolding) void this.runChain(execution);
    return this.ending.promise;
  }

  async answerTo(error: unknown): Promise<Answer> {
    const { responder } = this;
    // An interceptor may have answered an upload before its claim, with or without an error.
    const isAnswered =
      error === responder.error && (responder.chain === 'threw' || responder.isHolding);
    if (!responder.hasLeft && !isAnswered) this.fail(error);
    return (await this.ending.promise).answer!;
  }

  onAnswer(written: HttpAnswer): void {
    const { execution, responder } = this;
    const { chain, error } = responder;
    const endedInScope = !!execution && Execution.current() === execution;
    const final = responder.finalForm(written, endedInScope);
    const { status } = final;
    const how = execution
      ? howItEnded(this.route, execution, { status, chain, endedInScope })
      : 'interrupted';
    const isForeign = how === 'interrupted';
    const isClaiming = !execution || execution.phase === 'claiming';
    if (isForeign && !isClaiming && status < 400 && chain !== 'threw') {
      const reason = 'A success was sent while the handler still ran.';
      return this.fail(new IdempotencyException('idempotency_timeout', reason));
    }
    if (status < 400 && execution && this.isFromFailedTry(execution, endedInScope)) {
      return this.fail(successWasUndone());
    }
    let answer;
    try {
      answer = responder.hold(final, isForeign);
    } catch (invalidHeader) {
      return this.fail(asBroken(invalidHeader));
    }
    this.hasAnswered = how === 'returned';
    if (this.hasAnswered) this.listener!.onAnswered(status < 400);
    // Middleware has answered for a request that still waits for its key: nothing needs to commit.
    if (isForeign && isClaiming) responder.sendHeld();
    this.ending.resolve({ how: isForeign && isClaiming ? 'never started' : how, error, answer });
  }

  onBroken(cause: unknown): void {
    if (this.responder.isCollecting) this.fail(asBroken(cause));
  }

  private async executeAndSend(onEnd: () => void): Promise<void> {
    const { responder } = this;
    try {
      const { type, answer } = await execute(this.engine, this);
      this.upload?.mayRun.resolve(false);
      if (type === 'replayed' || type === 'waited') responder.replay(answer!);
      else if (type === 'executed' && this.execution!.unitOfWork && this.execution!.batchTurns)
        await this.sendInBatch(this.execution!.batchTurns);
      else responder.sendHeld();
      // Where the chain never began, Nest still waits for a result.
      if (!this.upload && this.execution?.handler === 'pending') responder.resolve(undefined);
    } catch (error) {
      logError(`${this.route.label} could not send its answer`, error);
    }
    // An upload's chain may still be on its way to `last`, which must then end it quietly.
    if (!this.upload) onEnd();
  }

  /** Each commit is confirmed on its own connection, and answers are cheaper to send together. */
  private async sendInBatch(turns: number): Promise<void> {
    const { activity } = this.engine;
    activity.begin();
    await nextBatch(turns);
    activity.end();
    this.responder.sendHeld();
  }

  /** An upload is read by a later interceptor, and a slow one must hold neither key nor connection. */
  private async identifyUpload(execution: Execution): Promise<Identity> {
    this.upload = { isRead: deferred(), mayRun: deferred() };
    void this.runChain(execution);
    const early = await Promise.race([this.upload.isRead.promise, this.ending.promise]);
    if (early?.how === 'returned') return NO_KEY;
    if (early) throw early.error;
    return identifyRequest(this.route, this.context);
  }

  private async runChain(execution: Execution): Promise<void> {
    const { responder } = this;
    try {
      const result: unknown = await execution.run(() => resultOf(this.next.handle()));
      // Never in a transaction: work that the handler has put off would join it during the pause.
      const pauseTurns = execution.unitOfWork ? undefined : execution.batchTurns;
      if (!responder.mustDrain(result)) return responder.resolve(result, pauseTurns);
      await execution.run(() => responder.drain(result));
    } catch (error) {
      if (responder.chain !== 'running') return;
      if (responder.isCollecting) return this.fail(execution.explain(error));
      if (execution.handler !== 'pending') {
        logError(`${this.route.label} failed after it had answered`, error);
      }
    }
    responder.resolveAfterSending();
  }

  private isFromFailedTry({ handler, unitOfWork }: Execution, endedInScope: boolean): boolean {
    const isWithFilters = this.responder.chain === 'threw';
    // Nest and the filters answer from outside the scope, but so may an `@Res()` handler's callback.
    if (!endedInScope && (isWithFilters || !this.route.answersItself)) return false;
    return !!unitOfWork?.mayCallerHaveFailed?.(isWithFilters || handler === 'threw', endedInScope);
  }

  private fail(error: unknown): void {
    if (this.responder.isHolding) this.ending = deferred();
    this.listener?.onFailed();
    this.responder.fail(error);
  }

  /** Throws. The job that it gives to `execute` does nothing but log and report the refusal. */
  private refuseAsAnswered(): never {
    const reason = 'Middleware or a guard had already answered, so the handler did not run.';
    const error = new IdempotencyException('idempotency_timeout', reason);
    const refuse = (): Promise<never> => Promise.reject(error);
    const { origin, limits } = this;
    void execute(this.engine, { origin, limits, identify: refuse, run: refuse });
    throw error;
  }
}

function asBroken(cause: unknown): IdempotencyException {
  if (cause instanceof IdempotencyException) return cause;
  return new IdempotencyException('idempotency_transaction_failed', messageOf(cause), cause);
}
