import { StreamableFile } from '@nestjs/common';
import type { ResponseBuffer } from './response-buffer.js';

export function isStream(value: unknown): value is AsyncIterable<unknown> {
  return typeof value === 'object' && value !== null && Symbol.asyncIterator in value;
}

export function isWebResponse(value: unknown): value is Response {
  return Object.prototype.toString.call(value) === '[object Response]';
}

export function isStreamedResult(result: unknown): boolean {
  return result instanceof StreamableFile || isStream(result) || isWebResponse(result);
}

/**
 * Reads such a result into the buffer. Left to Nest, the stream would be dropped when the client
 * hangs up, and its failure answered with a 400.
 */
export function drainStreamedResult(buffer: ResponseBuffer, result: unknown): Promise<void> {
  if (isWebResponse(result)) return buffer.drainResponse(result);

  const file = result instanceof StreamableFile ? result : undefined;
  const { type = 'application/octet-stream', disposition, length } = file?.getHeaders() ?? {};
  const own = buffer.getHeaders();
  return buffer.drain(file?.getStream() ?? (result as AsyncIterable<unknown>), {
    'content-type': own['content-type'] ?? type,
    'content-disposition': own['content-disposition'] ?? (disposition as string | undefined),
    'content-length': own['content-length'] ?? length,
  });
}
