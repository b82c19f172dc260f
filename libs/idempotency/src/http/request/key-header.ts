import { invalidKey, MAX_ID_LENGTH } from '../../core/identity.js';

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
const REPEATED = /^(.+?)(?: ?,\1)+$/;

/** `rawHeaders` alternates names and values; `headers` would have merged repeated ones. */
export function readKeyHeader(rawHeaders: string[], name: string): string | undefined {
  const wanted = name.toLowerCase();
  let value: string | undefined;
  for (let i = 0; i < rawHeaders.length; i += 2) {
    if (rawHeaders[i].length !== wanted.length || rawHeaders[i].toLowerCase() !== wanted) continue;
    if (value !== undefined) throw invalidKey('was sent more than once');
    value = rawHeaders[i + 1];
  }
  return value === undefined ? undefined : parseKeyHeader(value);
}

/** A quoted key loses its quotes and parameters. Any other is stored as it stands, `;` and all. */
export function parseKeyHeader(value: string): string {
  if (!value.startsWith('"')) {
    // This is how proxies and fetch() join repeated headers.
    if (value.includes(', ') && !ITEM.test(value)) {
      throw invalidKey('is a list; quote a key that holds ", "');
    }
    // Others join with no space. Taken as it stands, `K,K` would be a new key beside `K`.
    if (value.length <= MAX_ID_LENGTH && REPEATED.test(value)) {
      throw invalidKey('was sent more than once; quote a key that repeats itself after a comma');
    }
    return value;
  }
  const quoted = ITEM.exec(value);
  if (!quoted) throw invalidKey('is not one well-formed quoted string');
  return quoted[1].slice(1, -1).replace(/\\(.)/g, '$1');
}
