import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { from, lastValueFrom, mergeMap, type Observable, of } from 'rxjs';
import { deferred } from '../core/async.js';
import type { Engine } from '../core/engine.js';
import { Execution } from '../core/execution.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { logError } from '../core/log.js';
import { leaveScopes } from '../core/scope.js';
import type { NewRecord } from '../core/store.js';
import { IdempotencyException, messageOf } from '../core/exception.js';
import type { Edge, EdgeListener, HttpAnswer } from './edge.js';
import { ExpressEdge } from './express-edge.js';
import { FastifyEdge, type FastifyReply } from './fastify-edge.js';
import { type Circumstances, fateOf } from './fate.js';
import { hasUnreadBody, requestFingerprint } from './request-fingerprint.js';
import { identifyRequest } from './request-identity.js';
import { type HttpRequest, rawRequest } from './request.js';
import type { Route } from './route.js';
import { REPLAYED_HEADER, routeHeaders } from './stored-headers.js';
import { drainStreamedResult } from './streamed-answer.js';

const RETRY_AFTER_SECONDS = '1';
const NO_FINGERPRINT = Buffer.alloc(0);

/** One HTTP request: claims its key, holds its answer, and lets it leave after the commit. */
export class ProtectedRequest implements EdgeListener {
  private readonly execution: Execution;
  private readonly request: HttpRequest;
  private readonly edge: Edge;
  /** What middleware and guards set for this request alone. */
  private readonly ambientHeaders: OutgoingHttpHeaders;
  /** What Nest gets from the interceptor. */
  private readonly result = deferred<unknown>();
  /** Resolves when an answer has left that Nest did not send. */
  private readonly left = deferred();
  private chain: Circumstances['chain'] = 'running';
  private nestHasResult = false;
  private error: unknown;
  private refusal?: IdempotencyException;
  private hasRaised = false;
  private fingerprint: Buffer = NO_FINGERPRINT;
  private acquiring?: Promise<NewRecord | undefined>;
  private admitting?: Promise<boolean>;

  constructor(
    engine: Engine,
    private readonly route: Route,
    private readonly context: ExecutionContext,
  ) {
    const [request, response, next] =
      context.getArgs<[HttpRequest, ServerResponse | FastifyReply, () => void]>();
    const { maxResponseBytes } = route.limits;
    this.request = request;
    this.execution = new Execution(engine, route.limits, {
      source: 'http',
      operation: route.label,
      context,
    });
    if (('raw' in response ? response.raw : response).headersSent) {
      const reason = 'Middleware or a guard had already answered, so the handler did not run.';
      const error = new IdempotencyException('idempotency_timeout', reason);
      void this.execution.fail(error);
      throw error;
    }
    this.edge =
      'raw' in response
        ? new FastifyEdge(response, maxResponseBytes, this)
        : new ExpressEdge(response, next, maxResponseBytes, this);
    this.ambientHeaders = this.edge.getHeaders();
    for (const name of [...route.declaredHeaders, 'content-type']) delete this.ambientHeaders[name];
  }

  first(next: CallHandler): Observable<unknown> {
    this.execution.timedOut.catch((error: unknown) => this.onBroken(error));
    this.runChain(next).then(
      (result) => this.onResult(result),
      (error: unknown) => this.onError(error),
    );
    return from(this.result.promise);
  }

  /** Claims an upload's key, and restores the scope if an interceptor has lost it. */
  last(next: CallHandler): Observable<unknown> {
    const proceed = (): Observable<unknown> => this.execution.run(() => next.handle());
    if (!this.execution.claimEarly) return proceed();
    return from(this.admit()).pipe(mergeMap((isNew) => (isNew ? proceed() : of(undefined))));
  }

  onAnswer(answer: HttpAnswer): void {
    const endedInScope = Execution.current() === this.execution;
    this.conclude(answer, endedInScope).catch((error: unknown) => this.refuse(error));
  }

  onBroken(error: unknown): void {
    // Once an answer is on its way to the store, `conclude` hears of the same failure.
    if (this.edge.isCollecting) this.refuse(error);
  }

  private async runChain(next: CallHandler): Promise<unknown> {
    // An upload is read by a later interceptor, and a slow one must hold neither key nor connection.
    if (hasUnreadBody(this.request)) this.execution.claimEarly = () => this.acquire();
    else if (!(await this.admit())) return undefined;

    return this.execution.run(async () => {
      const result: unknown = await lastValueFrom(next.handle());
      if (this.route.answersItself || this.refusal || !this.edge.isCollecting) return result;
      const draining = drainStreamedResult(this.edge, result);
      if (!draining) return result;
      await draining;
      // Nest would answer a second time, so it gets its result after this answer has left.
      return this.left.promise;
    });
  }

  private acquire(): Promise<NewRecord | undefined> {
    return (this.acquiring ??= identifyRequest(this.route, this.context).then((id) =>
      this.execution.acquire(id),
    ));
  }

  /** Resolves to whether the handler is to run. Otherwise the stored answer has been sent. */
  private admit(): Promise<boolean> {
    return (this.admitting ??= this.claimOrReplay());
  }

  private async claimOrReplay(): Promise<boolean> {
    const { route, context, execution } = this;
    const id = await identifyRequest(route, context);
    const custom = route.options.fingerprint;
    if (id) {
      this.fingerprint = custom
        ? fingerprintOf('http', await custom(context))
        : await requestFingerprint(this.request);
    }
    const record = await (this.acquiring ??= execution.acquire(id));
    if (!record) return true;

    const { status, headers, body } = execution.replay(record, this.fingerprint);
    this.sendInstead({
      status,
      body,
      headers: { ...this.ambientHeaders, ...headers, [REPLAYED_HEADER]: 'true' },
    });
    return false;
  }

  private onResult(result: unknown): void {
    if (this.nestHasResult) return;
    this.nestHasResult = true;
    if (this.chain === 'running') this.chain = 'returned';
    this.result.resolve(result);
  }

  private onError(thrown: unknown): void {
    if (this.nestHasResult) return;
    if (!this.edge.isCollecting) {
      if (this.execution.claim)
        logError(`${this.route.label} failed after it had answered`, thrown);
      return void this.left.promise.then(() => this.onResult(undefined));
    }
    const error = this.execution.explain(thrown);
    if (error instanceof IdempotencyException) return this.refuse(error);
    this.edge.discardBody();
    this.throwToNest(error);
  }

  private throwToNest(error: unknown): void {
    this.chain = 'threw';
    this.error = error;
    // An exception filter may write to a row that the work has locked.
    const { holdsClaim, handler, claim } = this.execution;
    if (holdsClaim && handler !== 'pending') claim!.undo?.();
    if (!this.nestHasResult) {
      this.nestHasResult = true;
      return this.result.reject(error);
    }
    this.hasRaised = true;
    leaveScopes(() => this.edge.raise(error));
  }

  /** Replaces whatever the route has answered. The app's filters shape the refusal. */
  private refuse(cause: unknown): void {
    const refusal =
      cause instanceof IdempotencyException
        ? cause
        : new IdempotencyException('idempotency_transaction_failed', messageOf(cause), cause);
    this.refusal = refusal;
    this.edge.restart(this.headersFor(refusal));
    // The platform's error path can be taken only once.
    if (this.hasRaised) this.onAnswer(this.problem(refusal));
    else this.throwToNest(refusal);
  }

  private headersFor(refusal: IdempotencyException): OutgoingHttpHeaders {
    // Retries on a kept-alive connection would keep a closing server open for ever.
    const isLeaving =
      this.execution.engine.stopping.aborted && rawRequest(this.request).httpVersionMajor === 1;
    return {
      ...this.ambientHeaders,
      ...(refusal.retryable && { 'retry-after': RETRY_AFTER_SECONDS }),
      ...(isLeaving && { connection: 'close' }),
    };
  }

  private problem(refusal: IdempotencyException): HttpAnswer {
    return {
      status: refusal.getStatus(),
      headers: {
        ...this.headersFor(refusal),
        'content-type': 'application/problem+json; charset=utf-8',
      },
      body: Buffer.from(JSON.stringify(refusal.getResponse())),
    };
  }

  private async conclude(ended: HttpAnswer, endedInScope: boolean): Promise<void> {
    const { execution, error, chain } = this;
    const answer = this.refusal ? this.asRefusal(ended, this.refusal, endedInScope) : ended;
    const { status } = answer;
    const fate = execution.holdsClaim
      ? fateOf(this.route, execution, { status, chain, error, endedInScope })
      : 'release';

    if (fate === 'commit') await execution.commit(this.recordOf(answer));
    else if (fate === 'store failure') await execution.commitFailure(this.recordOf(answer), error);
    else if (fate === 'interrupted' && status < 400 && chain !== 'threw') {
      throw new IdempotencyException(
        'idempotency_timeout',
        'A success was sent while the handler still ran.',
      );
    } else {
      // A handler that returned has had its effects, which a store without transactions keeps.
      const isUnsettled =
        fate === 'interrupted' || (!!this.refusal && execution.handler === 'returned');
      await execution.fail(error, status, isUnsettled);
    }
    if (this.refusal || fate === 'interrupted' || !this.nestHasResult) this.sendInstead(answer);
    else this.edge.send(answer);
  }

  /** After a refusal, neither a straggling route nor a filter can turn it into a success. */
  private asRefusal(
    answer: HttpAnswer,
    refusal: IdempotencyException,
    endedInScope: boolean,
  ): HttpAnswer {
    const problem = this.problem(refusal);
    if (endedInScope || answer.status < 400) return problem;
    if (!answer.body.equals(problem.body)) return answer;
    return {
      ...answer,
      headers: { ...answer.headers, 'content-type': problem.headers['content-type'] },
    };
  }

  private recordOf({ status, headers, body }: HttpAnswer): NewRecord {
    const answer = { status, headers: routeHeaders(headers, this.ambientHeaders), body };
    return { fingerprint: this.fingerprint, answer };
  }

  /** Sends an answer where Nest or the route has yet to send one. */
  private sendInstead(answer: HttpAnswer): void {
    this.edge.send(answer);
    this.edge.mute();
    this.left.resolve();
  }
}
