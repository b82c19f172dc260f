import type { IncomingMessage } from 'node:http';

export interface UploadedFile {
  fieldname?: string;
  originalname?: string;
  mimetype?: string;
  buffer?: Buffer;
  path?: string;
}

/** What Express's and Fastify's requests have in common, or add through Nest. */
export interface HttpRequest {
  method: string;
  url: string;
  originalUrl?: string;
  hostname?: string;
  headers: IncomingMessage['headers'];
  body?: unknown;
  rawBody?: unknown;
  file?: UploadedFile;
  files?: UploadedFile[] | Record<string, UploadedFile[]>;
  user?: Record<string, unknown>;
  raw?: IncomingMessage;
}

export function hostOf(hostname: string | undefined): string | undefined {
  return hostname?.toLowerCase().replace(/:\d+$/, '');
}

export function rawRequest(request: HttpRequest): IncomingMessage {
  return request.raw ?? (request as IncomingMessage);
}
