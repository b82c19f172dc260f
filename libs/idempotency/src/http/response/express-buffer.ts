import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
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
