import { randomUUID } from 'node:crypto';
import { request } from 'node:http';

export const newKey = () => randomUUID();

/**
 * One request on a connection of its own, with nothing decoded or merged on the way.
 * `body` is sent as JSON unless it is a string or a Buffer; `key` and `client` may be null.
 */
export function send(url, options = {}) {
  const { method = 'POST', key = newKey(), client = 'alice', body, signal } = options;
  const isRaw = typeof body === 'string' || Buffer.isBuffer(body);
  const bytes = body === undefined ? undefined : Buffer.from(isRaw ? body : JSON.stringify(body));
  const headers = {
    ...(key !== null && { 'idempotency-key': key }),
    ...(client !== null && { 'x-client': client }),
    ...(bytes && { 'content-type': 'application/json', 'content-length': bytes.length }),
    ...options.headers,
  };
  return new Promise((resolve, reject) => {
    const outgoing = request(url, { method, headers, signal, agent: options.agent ?? false });
    outgoing.on('error', reject).on('response', (response) => {
      response
        .toArray()
        .then((chunks) => resolve(answerOf(response, Buffer.concat(chunks))), reject);
    });
    outgoing.end(bytes);
  });
}

function answerOf({ statusCode, headers }, bytes) {
  return {
    status: statusCode,
    headers,
    bytes,
    text: bytes.toString(),
    replayed: headers['idempotent-replayed'] === 'true',
    get json() {
      return JSON.parse(bytes.toString());
    },
  };
}

/** Encodes a multipart body as fetch() would, with a new boundary each time. */
export async function multipart(fields, files) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  for (const [name, content] of Object.entries(files)) {
    form.append(name, new Blob([content]), `${name}.txt`);
  }
  const encoded = new Response(form);
  const headers = { 'content-type': encoded.headers.get('content-type') };
  return { headers, body: Buffer.from(await encoded.arrayBuffer()) };
}
