import { invalidKey } from '../../core/identity.js';

// The IETF draft makes the header an item of RFC 9651: a value, and then any parameters.
const STRING = /"(?:[^"\\]|\\["\\])*"/.source;
const VALUE = [
  STRING,
  /-?\d{1,12}\.\d{1,3}|@?-?\d{1,15}/.source, // decimal, date, integer
  /[A-Za-z*][\w!#$%&'*+.^`|~:/-]*/.source, // token
  /:[A-Za-z\d+/=]*:|\?[01]/.source, // bytes, boolean
  /%"(?:[^"%]|%[\da-f]{2})*"/.source, // display string
].join('|');
const ITEM = new RegExp(`^(${VALUE})(?:; *[a-z*][a-z\\d_.*-]*(?:=(?:${VALUE}))?)*$`);

/** `rawHeaders` alternates names and values; `headers` would have merged repeated ones. */
export function readKeyHeader(rawHeaders: string[], name: string): string | undefined {
  const wanted = name.toLowerCase();
  const values = rawHeaders.filter(
    (_, i) => i % 2 === 1 && rawHeaders[i - 1].toLowerCase() === wanted,
  );
  if (values.length > 1) throw invalidKey('was sent more than once');
  return values.length === 0 ? undefined : parseKeyHeader(values[0]);
}

/** A quoted key loses its quotes and parameters. Any other is stored as it stands, `;` and all. */
export function parseKeyHeader(value: string): string {
  if (!value.startsWith('"')) {
    // This is how proxies and fetch() join repeated headers.
    if (value.includes(', ') && !ITEM.test(value)) {
      throw invalidKey('is a list; quote a key that holds ", "');
    }
    return value;
  }
  const quoted = ITEM.exec(value);
  if (!quoted) throw invalidKey('is not one well-formed quoted string');
  return quoted[1].slice(1, -1).replace(/\\(.)/g, '$1');
}
