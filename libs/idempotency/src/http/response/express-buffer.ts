import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { nextBatch } from '../../core/async.js';
import { ResponseBuffer, type BufferListener } from './response-buffer.js';

const SHARES_HIDDEN_CLASSES = Number.parseInt(process.versions.node) >= 24;

const NO_MEMBERS = Object.create(null) as object;

/**
 * Express swaps the prototype of each response. Before Node 24, V8 then builds a new hidden class
 * for every member added to it. Deleting a member that is not the last makes the object a plain
 * hash table, which is faster than that.
 */
function asHashTable<T extends object>(object: T): T {
  if (SHARES_HIDDEN_CLASSES) return object;
  const members = object as { idempotencyA?: true; idempotencyB?: true };
  members.idempotencyA = members.idempotencyB = true;
  delete members.idempotencyB;
  delete members.idempotencyA;
  return object;
}

export class ExpressBuffer extends ResponseBuffer {
  constructor(
    response: ServerResponse,
    private readonly next: (error: unknown) => void,
    maxBytes: number,
    listener: BufferListener,
  ) {
    super(asHashTable(response), maxBytes, listener);
  }

  /** Node's own copy is a hash table, which is slow to walk and to spread. */
  getHeaders(): OutgoingHttpHeaders {
    const headers = Object.create(NO_MEMBERS) as OutgoingHttpHeaders;
    for (const name of this.raw.getHeaderNames()) headers[name] = this.raw.getHeader(name);
    return headers;
  }

  setHeader(name: string, value: OutgoingHttpHeaders[string]): void {
    this.raw.setHeader(name, value!);
  }

  removeHeader(name: string): void {
    this.raw.removeHeader(name);
  }

  raise(error: unknown): void {
    this.next(error);
  }

  /**
   * Lets the rest of Express's `send()` wait for the next batch, once the body is text and so
   * cannot change. What others write meanwhile is dropped, as it is after a whole answer.
   */
  pauseAtSend(turns: number): void {
    const response = this.raw as ServerResponse & { send: (...args: unknown[]) => unknown };
    // Middleware that has wrapped either one may count on the call being over when it returns.
    if (Object.hasOwn(response, 'send') || Object.hasOwn(response, 'json')) return;
    const { send } = response;
    const pause = (...args: unknown[]): unknown => {
      response.send = send;
      if (typeof args[0] !== 'string' || !this.isCollecting) return response.send(...args);
      const [status, headers] = [response.statusCode, this.getHeaders()];
      const resume = (): void => {
        // A refusal may have taken its place.
        if (this.state !== 'paused') return;
        this.discardBody();
        this.replaceHeaders(headers);
        [this.state, response.statusCode] = ['collecting', status];
        response.send(...args);
      };
      this.state = 'paused';
      nextBatch(turns).then(resume).catch(this.next);
      return response;
    };
    response.send = pause;
  }

  mute(): void {
    const nothing = (): ServerResponse => this.raw;
    Object.assign(this.raw, {
      status: nothing,
      send: nothing,
      json: nothing,
      redirect: nothing,
      render: nothing,
    });
  }
}
