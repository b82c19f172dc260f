import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { ExecutionContext } from '@nestjs/common';
import { type Deferred, deferred } from '../../core/async.js';
import type { Engine } from '../../core/engine.js';
import { IdempotencyException } from '../../core/exception.js';
import { leaveScopes } from '../../core/scope.js';
import type { Answer } from '../../core/store.js';
import { type HttpRequest, rawRequest } from '../request/request.js';
import type { Route } from '../route.js';
import type { Circumstances } from './ending.js';
import { ExpressBuffer } from './express-buffer.js';
import { FastifyBuffer, type FastifyReply } from './fastify-buffer.js';
import { asFiltered, linkToDocs, problemOf, refusalHeaders } from './refusals.js';
import type { BufferListener, HttpAnswer, ResponseBuffer } from './response-buffer.js';
import { assertValid, REPLAYED_HEADER, routeHeaders } from './stored-headers.js';
import { drainStreamedResult, isStreamedResult } from './streamed-answer.js';

/**
 * The way from a handler's result to the client:
 *
 * 1. `resolve` or `fail` gives Nest the result or the error, and Nest writes it to the buffer.
 * 2. The buffer tells its listener of the whole answer, which the listener has us `hold`.
 * 3. Once the store has decided, `sendHeld` or `replay` lets an answer leave.
 */
export class Responder {
  // Written by this class alone.
  /** Whether Nest has been given a result, or the request has failed. */
  chain: Circumstances['chain'] = 'running';
  error: unknown;
  /** An answer has left that Nest did not send. */
  hasLeft = false;

  private readonly buffer: ResponseBuffer;
  /** What middleware and guards set for this request alone. */
  private readonly ambientHeaders: OutgoingHttpHeaders;
  /** What Nest gets from the interceptor. */
  private readonly result = deferred<unknown>();
  private hasRaised = false;
  private held?: { answer: HttpAnswer; isForeign: boolean };
  private bypassed?: Deferred<void>;

  constructor(
    private readonly engine: Engine,
    private readonly route: Route,
    private readonly context: ExecutionContext,
    private readonly listener: BufferListener,
  ) {
    const [, response, next] =
      context.getArgs<[unknown, ServerResponse | FastifyReply, () => void]>();
    const { maxResponseBytes } = route.limits;
    this.buffer =
      'raw' in response
        ? new FastifyBuffer(response, maxResponseBytes, listener)
        : new ExpressBuffer(response, next, maxResponseBytes, listener);
    this.ambientHeaders = this.buffer.getHeaders();
    for (const name of route.declaredHeaders) delete this.ambientHeaders[name];
    delete this.ambientHeaders['content-type'];
  }

  get forNest(): Promise<unknown> {
    return this.result.promise;
  }

  get isCollecting(): boolean {
    return this.buffer.isCollecting;
  }

  get hasBegun(): boolean {
    return this.isCollecting && this.buffer.hasBegun;
  }

  get isHolding(): boolean {
    return this.held !== undefined;
  }

  mustDrain(result: unknown): boolean {
    if (this.route.answersItself || this.chain === 'threw' || !this.isCollecting) return false;
    return isStreamedResult(result);
  }

  drain(result: unknown): Promise<void> {
    return drainStreamedResult(this.buffer, result);
  }

  resolve(result: unknown, pauseTurns?: number): void {
    if (this.chain !== 'running') return;
    this.chain = 'returned';
    if (this.buffer instanceof ExpressBuffer && !this.route.takesResponse) {
      this.buffer.mayKeepChunks = true;
      if (pauseTurns) this.buffer.pauseAtSend(pauseTurns);
    }
    this.result.resolve(result);
  }

  /** For an answer that Nest did not write: given a result any earlier, it would write a second. */
  resolveAfterSending(): void {
    if (this.hasLeft) this.resolve(undefined);
    else void (this.bypassed ??= deferred()).promise.then(() => this.resolve(undefined));
  }

  /** Drops whatever the route has answered, and lets the app's filters answer the error. */
  fail(error: unknown): void {
    const { buffer, chain } = this;
    [this.chain, this.error, this.held] = ['threw', error, undefined];
    if (error instanceof IdempotencyException) buffer.restart(this.headersFor(error));
    else buffer.discardBody();

    if (chain === 'running') {
      this.result.reject(error);
    } else if (!this.hasRaised) {
      this.hasRaised = true;
      leaveScopes(() => buffer.raise(error));
    } else {
      // The platform's error path can be taken only once, so no filter sees this error.
      const refusal = error as IdempotencyException;
      this.listener.onAnswer(problemOf(refusal, this.headersFor(refusal)));
    }
  }

  /** The answer as the client would get it. After a refusal, only a filter may change it. */
  finalForm(answer: HttpAnswer, isHandlers: boolean): HttpAnswer {
    const { error } = this;
    if (!(error instanceof IdempotencyException)) return answer;
    const problem = problemOf(error, this.headersFor(error));
    // The handler answered after we refused the request: send the refusal instead.
    return isHandlers ? problem : asFiltered(answer, problem);
  }

  /** Keeps an answer until `sendHeld`, and returns the part to store. Throws on an invalid header. */
  hold(answer: HttpAnswer, isForeign: boolean): Answer {
    // Fastify would find out only as it sends, which is after the commit.
    if (this.buffer instanceof FastifyBuffer) assertValid(answer.headers);
    const headers = routeHeaders(answer.headers, this.ambientHeaders);
    this.held = { answer, isForeign };
    return { status: answer.status, headers, body: answer.body };
  }

  sendHeld(): void {
    if (this.hasLeft) return;
    const { answer, isForeign } = this.held!;
    const isRefusal = this.error instanceof IdempotencyException;
    if (this.chain === 'running' || isForeign || isRefusal) this.bypassNest(answer);
    else this.buffer.send(answer);
  }

  replay({ status, headers, body }: Answer): void {
    if (this.hasLeft) return;
    const all = { ...this.ambientHeaders, ...headers, [REPLAYED_HEADER]: 'true' };
    this.bypassNest({ status, headers: all, body });
  }

  /** Sends an answer where Nest or the route has yet to send one, and silences theirs. */
  private bypassNest(answer: HttpAnswer): void {
    this.hasLeft = true;
    this.buffer.send(answer);
    this.buffer.mute();
    this.bypassed?.resolve();
  }

  private headersFor(refusal: IdempotencyException): OutgoingHttpHeaders {
    const { httpVersionMajor } = rawRequest(this.context.getArgByIndex<HttpRequest>(0));
    const { stopping, options } = this.engine;
    const isClosing = stopping.aborted && httpVersionMajor === 1;
    const headers = { ...this.ambientHeaders, ...refusalHeaders(refusal, isClosing) };
    return options.docsUrl ? linkToDocs(refusal, options.docsUrl, headers) : headers;
  }
}
