import { invalidKey } from '../core/identity.js';

/** An RFC 8941 string, which the IETF draft uses. */
const QUOTED = /^"((?:[^"\\]|\\["\\])*)"$/;

/** `rawHeaders` alternates names and values; `headers` would have merged repeated ones. */
export function readKeyHeader(rawHeaders: string[], name: string): string | undefined {
  const wanted = name.toLowerCase();
  const values = rawHeaders.filter(
    (_, i) => i % 2 === 1 && rawHeaders[i - 1].toLowerCase() === wanted,
  );
  if (values.length > 1) throw invalidKey('was sent more than once');
  return values.length === 0 ? undefined : parseKeyHeader(values[0]);
}

export function parseKeyHeader(value: string): string {
  if (!value.startsWith('"')) {
    // This is how proxies and fetch() join repeated headers.
    if (value.includes(', ')) throw invalidKey('is a list; quote a key that holds ", "');
    return value;
  }
  const quoted = QUOTED.exec(value);
  if (!quoted) throw invalidKey('is not one well-formed quoted string');
  return quoted[1].replace(/\\(.)/g, '$1');
}
