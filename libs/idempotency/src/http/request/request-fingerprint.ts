import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createReadStream } from 'node:fs';
import type { IncomingMessage } from 'node:http';
import { unescape } from 'node:querystring';
import { pipeline } from 'node:stream/promises';
import { fingerprintOf, unreadable } from '../../core/fingerprint.js';
import { IdempotencyException } from '../../core/exception.js';
import { hostOf, type HttpRequest, rawRequest, type UploadedFile } from './request.js';

function announcesBody(raw: IncomingMessage): boolean {
  const length = raw.headers['content-length'];
  if (length !== undefined) return Number(length) > 0;
  const http2Stream = (raw as { stream?: { endAfterHeaders?: boolean } }).stream;
  return 'transfer-encoding' in raw.headers || http2Stream?.endAfterHeaders === false;
}

/** True of an upload until its interceptor has run, and of a type that no parser takes. */
export function hasUnreadBody(request: HttpRequest): boolean {
  const raw = rawRequest(request);
  if (raw.readableDidRead || raw.readableEnded || !announcesBody(raw)) return false;
  // Serverless adapters hand over the bytes without reading the stream.
  return typeof request.body !== 'string' && !Buffer.isBuffer(request.body);
}

/** A promise only where something has yet to be read. */
export function requestFingerprint(request: HttpRequest): Buffer | Promise<Buffer> {
  const uploads = uploadsOf(request);
  if (uploads.length === 0 && !hasUnreadBody(request)) return hashOf(request, []);
  return assertRead(request).then(async () =>
    hashOf(request, await Promise.all(uploads.map(describeFile))),
  );
}

/** Part of the stored format. It covers what the handler will see, so the parser's leniency counts. */
function hashOf(request: HttpRequest, files: unknown[]): Buffer {
  const target = request.originalUrl ?? request.url;
  const queryStart = target.indexOf('?');
  const segments = (queryStart < 0 ? target : target.slice(0, queryStart)).split('/');
  const path = target.includes('%') ? segments.map(unescape) : segments;
  const query = queryStart < 0 ? [] : sortedPairs(target.slice(queryStart));
  const host = hostOf(request.hostname);
  const body = visibleBody(request, files.length > 0);
  return fingerprintOf('http', request.method, host, path, query, body, files);
}

function sortedPairs(query: string): string[][] {
  const pairs = new URLSearchParams(query);
  pairs.sort();
  return [...pairs];
}

/** A chunked body may turn out to have no chunks. */
async function assertRead(request: HttpRequest): Promise<void> {
  if (!hasUnreadBody(request)) return;
  const raw = rawRequest(request);
  const isSized = 'content-length' in raw.headers;
  if (!isSized && !raw.complete && raw.readableLength === 0) await once(raw, 'readable');
  if (isSized || raw.readableLength > 0) throw unparsed();
}

function visibleBody(request: HttpRequest, hasFiles: boolean): unknown {
  const { body, rawBody, headers } = request;
  if (hasFiles || !rawRequest(request).readableDidRead) return body;
  // Express 4 leaves `{}` where something other than its parsers has consumed the body.
  const isPlaceholder =
    typeof body === 'object' &&
    body !== null &&
    !Buffer.isBuffer(body) &&
    !/json|urlencoded|multipart/i.test(headers['content-type'] ?? '') &&
    Object.keys(body).length === 0;
  if (body !== undefined && !isPlaceholder) return body;
  if (rawBody === undefined) throw unparsed();
  return rawBody;
}

function unparsed(): Error {
  const reason = 'This endpoint does not read a body of this type. Check Content-Type.';
  return new IdempotencyException('idempotency_body_unreadable', reason);
}

function uploadsOf({ file, files }: HttpRequest): UploadedFile[] {
  // @fastify/multipart puts methods under both names.
  const listed =
    typeof files === 'object' && files
      ? Object.values<UploadedFile | UploadedFile[]>(files).flat()
      : [];
  const all = typeof file === 'object' && file ? [file, ...listed] : listed;
  const field = ({ fieldname = '' }: UploadedFile): string => fieldname;
  return all.sort((a, b) => Number(field(a) > field(b)) - Number(field(a) < field(b)));
}

async function describeFile(file: UploadedFile): Promise<unknown[]> {
  const hash = createHash('sha256');
  if (file.buffer) hash.update(file.buffer);
  else if (file.path) await pipeline(createReadStream(file.path), hash, { end: false });
  else throw unreadable('a file that is neither in memory nor on disk');
  return [file.fieldname, file.originalname, file.mimetype, hash.digest('hex')];
}
