import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { finished, type Readable } from 'node:stream';
import { ignore } from '../../core/async.js';
import { leaveScopes } from '../../core/scope.js';
import type { AnswerHeaders } from '../../core/store.js';
import { IdempotencyException, messageOf, tooLarge } from '../../core/exception.js';
import { hideHangUp } from './hang-up.js';

export interface HttpAnswer {
  status: number;
  headers: OutgoingHttpHeaders;
  body: Buffer;
}

export interface BufferListener {
  /** The route has ended an answer. Nothing leaves until `send` is called. */
  onAnswer(answer: HttpAnswer): void;
  /** The answer can never be completed. */
  onBroken(error: unknown): void;
}

type Method = (...args: unknown[]) => unknown;
type Held = 'write' | 'end' | 'writeHead' | 'flushHeaders' | 'destroy' | 'emit';

/** Holds an answer at Node's response object: after Nest and the route, before compression. */
export abstract class ResponseBuffer {
  /** Set once only Express writes, which makes a new buffer for each answer. */
  mayKeepChunks = false;
  protected state: 'collecting' | 'paused' | 'answered' | 'sent' = 'collecting';
  private chunks: Buffer[] = [];
  private size = 0;
  /** The status and the length at the first write, when Node would have sent them. */
  private head?: { status: number; length: unknown };
  /** False after a refusal: what the route still writes is then dropped. */
  private takesWrites = true;
  private sources?: Readable[];
  /** Set once the client has gone. */
  private revealHangUp?: () => void;
  private hasDeferredClose = false;
  private readonly realEnd: Method;
  private readonly wrapped: { name: Held; wrapper: Method; real: Method }[] = [];

  constructor(
    protected readonly raw: ServerResponse,
    private maxBytes: number,
    private listener: BufferListener | undefined,
  ) {
    this.intercept('write', (...args) => {
      if (this.takesWrites) this.collect(args[0], args[1]);
      const callback = args.find((arg) => typeof arg === 'function');
      if (callback) process.nextTick(callback);
      return true;
    });
    this.realEnd = this.intercept('end', (...args) => {
      const callback = args.find((arg) => typeof arg === 'function') as Method | undefined;
      if (callback) raw.once('finish', callback);
      if (this.collect(args[0] === callback ? undefined : args[0], args[1])) this.answer();
      return raw;
    });
    this.intercept('writeHead', (status, ...rest) => {
      raw.statusCode = status as number;
      for (const [name, value] of headerEntries(rest.find((arg) => typeof arg === 'object'))) {
        raw.setHeader(name, value);
      }
      this.fixHead();
      return raw;
    });
    this.intercept('flushHeaders', () => this.fixHead());
    this.intercept('destroy', (error) => {
      this.break(error ?? 'the route destroyed the response');
      return raw;
    });
    const emit = this.intercept('emit', (event, ...args) => {
      if (event === 'pipe') this.watch(args[0] as Readable);
      // A 'close' would stop the streams that are piped into the answer, so it waits for `send`.
      if (event !== 'close') return emit.call(raw, event, ...args);
      this.revealHangUp ??= hideHangUp(raw);
      return (this.hasDeferredClose = true);
    });
    if (raw.destroyed) this.revealHangUp = hideHangUp(raw);
  }

  abstract getHeaders(): OutgoingHttpHeaders;
  abstract setHeader(name: string, value: OutgoingHttpHeaders[string]): void;
  abstract removeHeader(name: string): void;
  /** Hands an error to the app's global exception filters, once the interceptor can no longer. */
  abstract raise(error: unknown): void;
  /** Turns what Nest or the route would still send into nothing, since the answer has left. */
  abstract mute(): void;

  get isCollecting(): boolean {
    return this.state === 'collecting';
  }

  /** The answer has its status, or a stream is piped into it. */
  get hasBegun(): boolean {
    return this.hasHead || !!this.sources?.length;
  }

  /** Drops a half-written body, to make room for an exception filter's. */
  discardBody(): void {
    for (const source of this.sources?.splice(0) ?? []) source.unpipe(this.raw).destroy();
    this.chunks = [];
    this.size = 0;
    this.head = undefined;
  }

  /** Forgets the route's answer, and collects a refusal in its place. */
  restart(headers: OutgoingHttpHeaders): void {
    this.discardBody();
    this.replaceHeaders(headers);
    this.state = 'collecting';
    this.takesWrites = false;
    this.maxBytes = Infinity;
    // A route that is still writing must not bring the process down with "write after end".
    this.raw.on('error', ignore);
  }

  /** Collects a whole stream as the answer. `headers` are set last, so that an error lacks them. */
  async drain(
    source: AsyncIterable<unknown> | Iterable<unknown>,
    headers: OutgoingHttpHeaders = {},
  ): Promise<void> {
    const chunks = this.chunks;
    for await (const chunk of source) {
      if (this.chunks !== chunks || !this.collect(chunk)) return;
    }
    if (this.chunks !== chunks) return;
    for (const [name, value] of Object.entries(headers)) if (value) this.setHeader(name, value);
    this.answer();
  }

  /** Collects a WHATWG `Response`, whose status and headers come with it. */
  drainResponse({ status, headers, body }: Response): Promise<void> {
    this.raw.statusCode = status;
    const cookies = headers.getSetCookie();
    return this.drain(body ?? [], {
      ...Object.fromEntries(headers),
      'set-cookie': cookies.length > 0 ? cookies : undefined,
      // fetch() has already decoded the body.
      'content-encoding': undefined,
      'content-length': undefined,
      'transfer-encoding': undefined,
    });
  }

  send(answer: HttpAnswer): void {
    this.state = 'sent';
    // Express's response tends to reach V8's old space, and would take the whole job and body along.
    [this.listener, this.chunks] = [undefined, []];
    const methods = this.raw as unknown as Record<Held, Method>;
    for (const { name, wrapper, real } of this.wrapped)
      if (methods[name] === wrapper) methods[name] = real;
    this.revealHangUp?.();
    // Middleware's listeners are no part of the request's transaction.
    leaveScopes(() => {
      this.deliver(answer);
      if (this.hasDeferredClose) this.raw.emit('close');
    });
  }

  protected deliver(answer: HttpAnswer): void {
    this.applyHead(answer);
    this.realEnd.call(this.raw, answer.body);
  }

  /** Also undoes whatever the route changed while the commit was under way. */
  protected applyHead({ status, headers, body }: HttpAnswer): void {
    this.raw.statusCode = status;
    this.replaceHeaders(
      hasLength(status, headers) ? { ...headers, 'content-length': String(body.length) } : headers,
    );
  }

  protected get hasHead(): boolean {
    return this.head !== undefined;
  }

  protected get hasChunks(): boolean {
    return this.chunks.length > 0;
  }

  /** Returns whether the answer is still being collected. */
  protected collect(chunk: unknown, encoding?: unknown): boolean {
    if (this.state !== 'collecting') return false;
    this.fixHead();
    if (chunk === undefined || chunk === null) return true;

    this.size += Buffer.byteLength(chunk as string, encoding as BufferEncoding);
    if (this.size > this.maxBytes) {
      this.listener?.onBroken(tooLarge(this.maxBytes));
      return false;
    }
    // Otherwise a copy: the route may reuse its buffer as soon as the write has returned.
    const isKept = this.mayKeepChunks && Buffer.isBuffer(chunk);
    this.chunks.push(isKept ? chunk : Buffer.from(chunk as string, encoding as BufferEncoding));
    return true;
  }

  protected answer(): void {
    if (this.state !== 'collecting') return;
    const [status, headers] = [this.head?.status ?? this.raw.statusCode, this.getHeaders()];
    const declared = Number(headers['content-length'] ?? this.size);
    // `applyHead` corrects the length, which would hide a cut-off body from the client.
    if (declared !== this.size && status < 400 && hasLength(status, headers) && this.takesWrites) {
      return this.break(`its body has ${this.size} bytes, and its Content-Length says ${declared}`);
    }
    this.state = 'answered';
    const body = this.chunks.length === 1 ? this.chunks[0] : Buffer.concat(this.chunks);
    this.listener?.onAnswer({ status, headers, body });
  }

  protected break(cause: unknown): void {
    if (this.state !== 'collecting' || !this.takesWrites) return;
    const reason = `The answer broke off: ${messageOf(cause)}`;
    // A stream that watches the socket itself stops at a hang-up, through no fault of the route.
    const hasGone = this.revealHangUp ?? this.raw.socket?.destroyed;
    const code = hasGone ? 'idempotency_unavailable' : 'idempotency_transaction_failed';
    this.listener?.onBroken(new IdempotencyException(code, reason, cause));
  }

  /**
   * As in Node, the status at the first write is the one that counts. Only an error replaces it,
   * and the body with it, since error handlers see no `headersSent` here and so start over.
   */
  private fixHead(): void {
    const { head, raw } = this;
    const [status, length] = [raw.statusCode, raw.getHeader('content-length')];
    if (head && (status < 400 || (status === head.status && length === head.length))) return;
    if (head) this.chunks.length = this.size = 0;
    this.head = { status, length };
  }

  private watch(source: Readable): void {
    (this.sources ??= []).push(source);
    finished(source, { writable: false }, (error) => {
      if (error && this.sources?.includes(source)) this.break(error);
    });
  }

  protected replaceHeaders(wanted: OutgoingHttpHeaders): void {
    const current = this.getHeaders();
    for (const name in current) if (!(name in wanted)) this.removeHeader(name);
    for (const name in wanted)
      if (wanted[name] !== current[name]) this.setHeader(name, wanted[name]);
  }

  /** Wraps a method of the response. After `send`, it stays only if others have wrapped it in turn. */
  private intercept(name: Held, whileHeld: Method): Method {
    const methods = this.raw as unknown as Record<Held, Method>;
    const real = methods[name];
    // Assigned straight to a property, V8 would put the function, and so the request, in old space.
    const wrapper: Method = (...args) =>
      this.state === 'sent' ? real.apply(this.raw, args) : whileHeld(...args);
    methods[name] = wrapper;
    this.wrapped.push({ name, wrapper, real });
    return real;
  }
}

function hasLength(status: number, headers: OutgoingHttpHeaders): boolean {
  return status !== 204 && status !== 304 && !headers['transfer-encoding'];
}

/** `writeHead()` takes an object, a list of pairs, or a flat list of names and values. */
function headerEntries(headers: unknown): [string, string | string[]][] {
  if (!Array.isArray(headers)) return Object.entries((headers ?? {}) as AnswerHeaders);
  const flat = (Array.isArray(headers[0]) ? headers.flat() : headers) as string[];
  const merged = new Map<string, string[]>();
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i].toLowerCase();
    merged.set(name, (merged.get(name) ?? []).concat(flat[i + 1]));
  }
  return [...merged];
}
