import { request } from 'node:http';

export interface Call {
  path: string;
  body: unknown;
  apiKey?: string;
  key?: string;
  headers?: Record<string, string>;
}

export interface Answer {
  status: number;
  text: string;
  replayed: boolean;
}

/**
 * One try, with no retry. Rejects if the server stays silent for `timeout` milliseconds.
 * It uses `node:http`, since `fetch` would take a large share of the chaos run's processor time.
 */
export function post(origin: string, call: Call, timeout = 30_000): Promise<Answer> {
  const headers = {
    'Content-Type': 'application/json',
    ...(call.apiKey && { Authorization: `Bearer ${call.apiKey}` }),
    ...(call.key && { 'Idempotency-Key': call.key }),
    ...call.headers,
  };
  return new Promise((resolve, reject) => {
    const outgoing = request(origin + call.path, { method: 'POST', headers, timeout });
    outgoing.on('timeout', () => outgoing.destroy(new Error(`No answer in ${timeout} ms`)));
    outgoing.on('error', reject).on('response', (response) => {
      const replayed = response.headers['idempotent-replayed'] === 'true';
      let text = '';
      response.setEncoding('utf8').on('data', (chunk: string) => (text += chunk));
      response.on('error', reject);
      response.on('end', () => resolve({ status: response.statusCode ?? 0, text, replayed }));
    });
    outgoing.end(JSON.stringify(call.body));
  });
}
