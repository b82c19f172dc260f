import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { from, lastValueFrom, mergeMap, type Observable, of } from 'rxjs';
import { type Deferred, deferred } from '../core/async.js';
import type { Engine } from '../core/engine.js';
import { IdempotencyException, messageOf } from '../core/exception.js';
import {
  execute,
  type Identity,
  type Job,
  type JobListener,
  type Result,
} from '../core/execute.js';
import { Execution } from '../core/execution.js';
import type { Ending, StoreIf } from '../core/fate.js';
import type { Limits } from '../core/limits.js';
import { logError } from '../core/log.js';
import type { Origin } from '../core/outcome.js';
import { leaveScopes } from '../core/scope.js';
import type { Answer } from '../core/store.js';
import { asAttempt } from '../transport/handler-watch.js';
import type { ResponseBuffer, BufferListener, HttpAnswer } from './response/response-buffer.js';
import { type Circumstances, howItEnded } from './response/ending.js';
import { ExpressBuffer } from './response/express-buffer.js';
import { FastifyBuffer, type FastifyReply } from './response/fastify-buffer.js';
import { asFiltered, linkToDocs, problemOf, refusalHeaders } from './response/refusals.js';
import { hasUnreadBody } from './request/request-fingerprint.js';
import { identifyRequest, NO_KEY } from './request/request-identity.js';
import { type HttpRequest, rawRequest } from './request/request.js';
import type { Route } from './route.js';
import { REPLAYED_HEADER, routeHeaders } from './response/stored-headers.js';
import { drainStreamedResult } from './response/streamed-answer.js';

/** One HTTP request as a job: runs Nest's chain, and holds its answer until `execute` has ended. */
export class ProtectedRequest implements Job, BufferListener {
  readonly origin: Origin;
  readonly limits: Limits;
  readonly storeIf?: StoreIf;
  private readonly request: HttpRequest;
  private readonly buffer: ResponseBuffer;
  /** What middleware and guards set for this request alone. */
  private readonly ambientHeaders: OutgoingHttpHeaders;
  private next!: CallHandler;
  private execution?: Execution;
  private listener?: JobListener;
  /** An upload's chain starts before its claim, and stops at the last interceptor until then. */
  private upload?: { isRead: Deferred<void>; mayRun: Deferred<boolean> };

  /** What Nest gets from the interceptor, and how far Nest has come with it. */
  private readonly result = deferred<unknown>();
  private nest: 'waiting' | 'has result' | 'has raised' = 'waiting';
  private chain: Circumstances['chain'] = 'running';
  private error: unknown;

  /** The answer that is being collected. A refusal starts another. */
  private ending = deferred<Ending>();
  private held?: { answer: HttpAnswer; isForeign: boolean };
  /** Resolves when an answer has left that Nest did not send. */
  private readonly left = deferred();
  private hasLeft = false;

  constructor(
    private readonly engine: Engine,
    private readonly route: Route,
    private readonly context: ExecutionContext,
  ) {
    const [request, response, next] =
      context.getArgs<[HttpRequest, ServerResponse | FastifyReply, () => void]>();
    this.origin = { source: 'http', operation: route.label, context };
    if (('raw' in response ? response.raw : response).headersSent) {
      const reason = 'Middleware or a guard had already answered, so the handler did not run.';
      const error = new IdempotencyException('idempotency_timeout', reason);
      const refuse = (): Promise<never> => Promise.reject(error);
      void execute(engine, {
        origin: this.origin,
        limits: route.limits,
        identify: refuse,
        run: refuse,
      });
      throw error;
    }
    this.limits = route.limits;
    this.storeIf = route.options.storeIf;
    this.request = request;
    const { maxResponseBytes } = route.limits;
    this.buffer =
      'raw' in response
        ? new FastifyBuffer(response, maxResponseBytes, this)
        : new ExpressBuffer(response, next, maxResponseBytes, this);
    this.ambientHeaders = this.buffer.getHeaders();
    for (const name of [...route.declaredHeaders, 'content-type']) delete this.ambientHeaders[name];
  }

  first(next: CallHandler): Observable<unknown> {
    this.next = next;
    execute(this.engine, this)
      .then((result) => this.deliver(result))
      .catch((error: unknown) => logError(`${this.route.label} could not send its answer`, error));
    return from(this.result.promise);
  }

  last(next: CallHandler): Observable<unknown> {
    const proceed = (): Observable<unknown> => asAttempt(this.execution!, next);
    if (!this.upload) return proceed();
    this.upload.isRead.resolve();
    return from(this.upload.mayRun.promise).pipe(
      mergeMap((may) => (may ? proceed() : of(undefined))),
    );
  }

  listen(listener: JobListener): void {
    this.listener = listener;
  }

  async identify(execution: Execution): Promise<Identity> {
    const { route, context, request } = this;
    this.execution = execution;
    // An upload is read by a later interceptor, and a slow one must hold neither key nor connection.
    if (hasUnreadBody(request)) {
      this.upload = { isRead: deferred(), mayRun: deferred() };
      this.runChain(execution);
      const early = await Promise.race([this.upload.isRead.promise, this.ending.promise]);
      if (early?.how === 'returned') return NO_KEY;
      if (early) throw early.error;
    }
    return identifyRequest(route, context);
  }

  run(execution: Execution): Promise<Ending> {
    if (this.upload) this.upload.mayRun.resolve(!this.held);
    else if (!this.held) this.runChain(execution);
    return this.ending.promise;
  }

  async answerTo(error: unknown): Promise<Answer> {
    // An interceptor may have answered an upload before its claim, with or without an error.
    const isAnswered = error === this.error && (this.chain === 'threw' || !!this.held);
    if (!this.hasLeft && !isAnswered) this.fail(error);
    return (await this.ending.promise).answer!;
  }

  onAnswer(ended: HttpAnswer): void {
    const { execution, chain, error } = this;
    const endedInScope = !!execution && Execution.current() === execution;
    let answer = ended;
    if (error instanceof IdempotencyException) {
      const problem = problemOf(error, this.headersFor(error));
      // What is ended in scope comes from a route that has not noticed.
      answer = endedInScope ? problem : asFiltered(ended, problem);
    }
    const { status, body } = answer;
    let how = execution
      ? howItEnded(this.route, execution, { status, chain, endedInScope })
      : 'interrupted';
    const isClaiming = !execution || execution.phase === 'claiming';
    if (how === 'interrupted' && !isClaiming && status < 400 && chain !== 'threw') {
      const reason = 'A success was sent while the handler still ran.';
      return this.fail(new IdempotencyException('idempotency_timeout', reason));
    }
    let headers;
    try {
      headers = routeHeaders(answer.headers, this.ambientHeaders);
    } catch (invalid) {
      return this.onBroken(invalid, true);
    }
    if (how === 'returned') this.listener!.onAnswered();
    this.held = { answer, isForeign: how === 'interrupted' };
    // Middleware has answered for a request that still waits for its key.
    if (how === 'interrupted' && isClaiming) {
      how = 'never started';
      this.sendInstead(answer);
    }
    this.ending.resolve({ how, error, answer: { status, headers, body } });
  }

  onBroken(cause: unknown, isWhole = false): void {
    if (!isWhole && !this.buffer.isCollecting) return;
    const reason = messageOf(cause);
    this.fail(
      cause instanceof IdempotencyException
        ? cause
        : new IdempotencyException('idempotency_transaction_failed', reason, cause),
    );
  }

  private runChain(execution: Execution): void {
    const run = async (): Promise<unknown> => {
      const result: unknown = await lastValueFrom(this.next.handle());
      if (this.route.answersItself || this.chain === 'threw' || !this.buffer.isCollecting)
        return result;
      const draining = drainStreamedResult(this.buffer, result);
      if (!draining) return result;
      await draining;
      // Nest would answer a second time, so it gets its result after this answer has left.
      return this.left.promise;
    };
    execution.run(run).then(
      (result) => this.giveToNest(result),
      (error: unknown) => {
        if (this.nest !== 'waiting') return;
        if (this.buffer.isCollecting) return this.fail(execution.explain(error));
        if (execution.handler !== 'pending')
          logError(`${this.route.label} failed after it had answered`, error);
        void this.left.promise.then(() => this.giveToNest(undefined));
      },
    );
  }

  private giveToNest(result: unknown): void {
    if (this.nest !== 'waiting') return;
    this.nest = 'has result';
    this.chain = 'returned';
    this.result.resolve(result);
  }

  /** Replaces whatever the route has answered. The app's filters shape the error. */
  private fail(error: unknown): void {
    const { buffer, nest } = this;
    [this.chain, this.error] = ['threw', error];
    if (this.held) [this.ending, this.held] = [deferred(), undefined];
    if (error instanceof IdempotencyException) buffer.restart(this.headersFor(error));
    else buffer.discardBody();
    this.listener?.onFailed();

    if (nest === 'waiting') {
      this.nest = 'has result';
      this.result.reject(error);
    } else if (nest === 'has result') {
      this.nest = 'has raised';
      leaveScopes(() => buffer.raise(error));
    } else {
      // The platform's error path can be taken only once.
      const refusal = error as IdempotencyException;
      this.onAnswer(problemOf(refusal, this.headersFor(refusal)));
    }
  }

  private headersFor(refusal: IdempotencyException): OutgoingHttpHeaders {
    const isLeaving =
      this.engine.stopping.aborted && rawRequest(this.request).httpVersionMajor === 1;
    const headers = { ...this.ambientHeaders, ...refusalHeaders(refusal, isLeaving) };
    const { docsUrl } = this.engine.options;
    return docsUrl ? linkToDocs(refusal, docsUrl, headers) : headers;
  }

  private deliver({ type, answer }: Result): void {
    const { held } = this;
    this.upload?.mayRun.resolve(false);
    if (!this.hasLeft && (type === 'replayed' || type === 'waited')) {
      const { status, headers, body } = answer!;
      this.sendInstead({
        status,
        body,
        headers: { ...this.ambientHeaders, ...headers, [REPLAYED_HEADER]: 'true' },
      });
    } else if (!this.hasLeft) {
      const isNests = this.nest !== 'waiting' && !held!.isForeign;
      if (isNests && !(this.error instanceof IdempotencyException)) this.buffer.send(held!.answer);
      else this.sendInstead(held!.answer);
    }
    if (!this.upload && this.execution?.handler === 'pending') this.giveToNest(undefined);
  }

  /** Sends an answer where Nest or the route has yet to send one. */
  private sendInstead(answer: HttpAnswer): void {
    this.hasLeft = true;
    this.buffer.send(answer);
    this.buffer.mute();
    this.left.resolve();
  }
}
