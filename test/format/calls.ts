import { ClientTCP } from '@nestjs/microservices';
import { lastValueFrom, toArray } from 'rxjs';
import { multipart } from '../support/http-client.js';

/** Leaves out the headers that are made anew for each answer. */
function answerOf({ status, headers, bytes }) {
  const fresh = /^(date|connection|keep-alive|content-length|transfer-encoding|idempotent-.*)$/;
  const kept = Object.entries(headers).filter(([name]) => !fresh.test(name));
  return { status, headers: Object.fromEntries(kept), body: bytes.toString('latin1') };
}

const request = (path, sent) => async (app, key) =>
  answerOf(await app.post(path, { key, ...(typeof sent === 'function' ? await sent() : sent) }));

const run = (address) => async (app, key) => {
  const { status, json } = await app.post('/call', { body: address(key) });
  return { status, result: json.result };
};

/** Nest's server answers an event that is sent as a request, so its end can be awaited too. */
const message = (pattern, data) => async (app, id) => {
  const client = new ClientTCP({ host: '127.0.0.1', port: app.messagePort });
  try {
    return await lastValueFrom(client.send(pattern, { id, ...data }).pipe(toArray()));
  } finally {
    client.close();
  }
};

/** Each is called with a running released.app.ts and a key, and resolves to what a caller sees. */
export const CALLS = {
  request: request('/orders/a%20b/pay?b=2&a=1', { body: { tags: ['é', null], amount: 100 } }),
  form: request('/run', {
    body: 'note=a+b&amount=5',
    headers: { 'content-type': 'application/x-www-form-urlencoded' },
  }),
  'odd-client': request('/run', { client: 'consumer:{a} 1%' }),
  'no-content': request('/nothing'),
  declined: request('/fail', { body: { status: 402 } }),
  bug: request('/fail', { body: {} }),
  upload: request('/upload', () => multipart({ note: 'x' }, { file: 'content' })),
  download: request('/download'),
  reply: message('ask', { replies: [{ id: 1 }] }),
  replies: message('ask', { replies: ['a', null, 'é'] }),
  event: message('tell'),
  run: run((key) => ({ consumer: 'ledger', key: [key, 7], payload: { a: 1 }, result: { id: 1 } })),
  'run-without-result': run((key) => ({ clientId: 42, key })),
};
