import { badOption } from './options.js';

/** The header's value. Quotes keep spaces from being trimmed, and commas from making a list. */
export function keyHeaderValue(key: unknown): string {
  if (typeof key !== 'string' || !/^[\x20-\x7e]{1,255}$/.test(key)) {
    throw badOption('key', '1 to 255 printable ASCII characters');
  }
  return /[ ",]/.test(key) ? JSON.stringify(key) : key;
}

/** The inverse, for a header that the caller has set. As on the server, parameters do not count. */
export function keyInHeader(value: string | null): string | undefined {
  const quoted = value?.match(/^"((?:[^\\]|\\.)*?)"(?:;.*)?$/);
  return quoted?.[1].replace(/\\(.)/g, '$1') ?? value ?? undefined;
}

/**
 * For the `key` option: a hash of method, URL and body, so equal requests are one operation. The
 * hash is a format: an app that is upgraded between two tries must arrive at the same key.
 */
export async function contentKey(request: Request): Promise<string> {
  const isForm = /^multipart\/form-data/i.test(request.headers.get('content-type') ?? '');
  const body = isForm ? await formContent(request) : await sha256(request);
  return sha256(new Blob([JSON.stringify([request.method, request.url, body])]));
}

/** Leaves out the boundary, which is random. */
async function formContent(request: Request): Promise<unknown[]> {
  return Promise.all(
    [...(await request.formData())].map(async ([name, value]) =>
      typeof value === 'string' ? [name, value] : [name, value.name, await sha256(value)],
    ),
  );
}

async function sha256(content: Blob | Request): Promise<string> {
  const digest = await crypto.subtle.digest('SHA-256', await content.arrayBuffer());
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, '0')).join('');
}
