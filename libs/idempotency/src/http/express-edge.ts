import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { Edge, type EdgeListener } from './edge.js';

export class ExpressEdge extends Edge {
  constructor(
    response: ServerResponse,
    private readonly next: (error: unknown) => void,
    maxBytes: number,
    listener: EdgeListener,
  ) {
    super(response, maxBytes, listener);
  }

  getHeaders(): OutgoingHttpHeaders {
    return this.raw.getHeaders();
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
