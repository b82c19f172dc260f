import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import type { INestApplication } from '@nestjs/common';
import { REPLAYED_HEADER } from '../http/response/stored-headers.js';

export interface CheckedRequest {
  /** Default: POST. */
  method?: string;
  path: string;
  headers?: Record<string, string>;
  /** A plain object or an array is sent as JSON; anything else as `fetch()` would send it. */
  body?: unknown;
}

export interface Reply {
  status: number;
  /** Absent where the answer does not say. */
  replayed?: boolean;
  body: Buffer;
}

export function isJson(body: unknown): body is object {
  // Not `instanceof`: under Jest, a test's objects and Node's come from different realms.
  return Array.isArray(body) || Object.prototype.toString.call(body) === '[object Object]';
}

/** A port of its own in front of the app, which therefore need not listen and is left as it was. */
export class Loopback {
  private constructor(private readonly server: Server) {}

  static async open(app: INestApplication): Promise<Loopback> {
    await app.init();
    const platform = app.getHttpAdapter();
    if (platform.getType() === 'fastify') {
      await (platform.getInstance() as { ready(): PromiseLike<void> }).ready();
    }
    const target = app.getHttpServer() as Server;
    const server = createServer((request, response) => target.emit('request', request, response));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    return new Loopback(server);
  }

  async send({ method = 'POST', path, headers: given, body }: CheckedRequest): Promise<Reply> {
    const headers = new Headers(given);
    if (isJson(body) && !headers.has('content-type')) {
      headers.set('content-type', 'application/json');
    }
    // No connection is reused, so none that `hangUp()` has cut.
    headers.set('connection', 'close');
    const { port } = this.server.address() as AddressInfo;
    const response = await fetch(`http://127.0.0.1:${port}${path}`, {
      method,
      headers,
      body: isJson(body) ? JSON.stringify(body) : (body as RequestInit['body']),
      redirect: 'manual',
    });
    return {
      status: response.status,
      replayed: response.headers.has(REPLAYED_HEADER),
      body: Buffer.from(await response.arrayBuffer()),
    };
  }

  hangUp(): void {
    this.server.closeAllConnections();
  }

  async close(): Promise<void> {
    this.server.close().closeAllConnections();
    await once(this.server, 'close');
  }
}
