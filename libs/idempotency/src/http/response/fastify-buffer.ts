import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { AbstractHttpAdapter } from '@nestjs/core';
import { ResponseBuffer, type BufferListener, type HttpAnswer } from './response-buffer.js';
import { isStream, isWebResponse } from './streamed-answer.js';

const BUFFER = Symbol('buffer');

export interface FastifyReply {
  [BUFFER]?: FastifyBuffer;
  raw: ServerResponse;
  sent: boolean;
  getHeaders(): OutgoingHttpHeaders;
  header(name: string, value: unknown): unknown;
  removeHeader(name: string): unknown;
  send(payload?: unknown): unknown;
}

type Proceed = (error: null, payload: unknown) => void;
type OnSend = (request: unknown, reply: FastifyReply, payload: unknown, proceed: Proceed) => void;

const hooked = new WeakSet<object>();

/** Adds the `onSend` hook, once for each Fastify instance. Does nothing on other platforms. */
export function holdFastifyAnswers(adapter: AbstractHttpAdapter | undefined): void {
  if (adapter?.getType() !== 'fastify' || hooked.has(adapter)) return;
  hooked.add(adapter);
  const fastify = adapter.getInstance<{ addHook(name: 'onSend', hook: OnSend): void }>();
  fastify.addHook('onSend', (_request, reply, payload, proceed) => {
    const buffer = reply[BUFFER];
    if (buffer) buffer.onSend(payload, proceed);
    else proceed(null, payload);
  });
}

/** Fastify compresses in a later hook, so the answer is held in a hook too, besides `reply.raw`. */
export class FastifyBuffer extends ResponseBuffer {
  /** Resumes the hooks that follow. Those of a superseded `send()` are never resumed. */
  private resume?: Proceed;
  private outgoing?: HttpAnswer;

  constructor(
    private readonly reply: FastifyReply,
    maxBytes: number,
    listener: BufferListener,
  ) {
    super(reply.raw, maxBytes, listener);
    reply[BUFFER] = this;
  }

  getHeaders(): OutgoingHttpHeaders {
    return this.reply.getHeaders();
  }

  setHeader(name: string, value: OutgoingHttpHeaders[string]): void {
    // A hijacked reply is written without the headers that Fastify keeps.
    if (this.reply.sent) return void this.raw.setHeader(name, value!);
    if (name === 'set-cookie') this.reply.removeHeader(name);
    this.reply.header(name, value);
  }

  removeHeader(name: string): void {
    this.reply.removeHeader(name);
  }

  raise(error: unknown): void {
    if (this.reply.sent) this.answer();
    else this.reply.send(error);
  }

  mute(): void {
    const { reply } = this;
    const send = reply.send.bind(reply);
    const nothing = (): FastifyReply => reply;
    // A later hook may still fail, and Fastify's error handler must then be able to answer.
    Object.assign(reply, {
      send: (payload: unknown) => (payload === undefined || reply.sent ? reply : send(payload)),
      code: (status: number) => (
        (this.raw.statusCode = status < 500 ? this.raw.statusCode : status),
        reply
      ),
      status: nothing,
      redirect: nothing,
      view: nothing,
    });
  }

  override restart(headers: OutgoingHttpHeaders): void {
    super.restart(headers);
    this.resume = undefined;
    // @fastify/cookie keeps the route's cookies to itself until its own, later hook.
    const writeHead = this.raw.writeHead.bind(this.raw) as (...args: unknown[]) => ServerResponse;
    this.raw.writeHead = (...args: unknown[]) => {
      this.reply.removeHeader('set-cookie');
      if (headers['set-cookie']) this.setHeader('set-cookie', headers['set-cookie']);
      return writeHead(...args);
    };
  }

  onSend(payload: unknown, proceed: Proceed): void {
    if (this.outgoing) {
      const answer = this.outgoing;
      this.outgoing = undefined;
      this.applyHead(answer);
      return proceed(null, answer.body.length > 0 ? answer.body : null);
    }
    // Fastify sends nothing once more when an async handler returns before its answer has left.
    if (this.state === 'sent') return payload === undefined ? undefined : proceed(null, payload);
    if (!this.isCollecting || (payload === undefined && (this.resume || this.hasHead))) return;
    if (this.hasChunks && this.raw.statusCode < 400) {
      return this.break('the route sent a second body after it had begun one');
    }

    this.discardBody();
    this.resume = proceed;
    if (isWebResponse(payload)) this.drainResponse(payload).catch((error) => this.break(error));
    else if (isStream(payload)) this.drain(payload).catch((error) => this.break(error));
    else {
      // Fastify measures such a payload itself, whatever the route has declared.
      this.removeHeader('content-length');
      if (this.collect(payload)) this.answer();
    }
  }

  protected override deliver(answer: HttpAnswer): void {
    if (this.reply.sent) return super.deliver(answer);
    this.outgoing = answer;
    if (this.resume) this.onSend(undefined, this.resume);
    else this.reply.send();
  }
}
