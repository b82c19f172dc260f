/** The header that makes the demo's server kill itself just before the commit. */
export const DIE_BEFORE_COMMIT = 'Demo-Die-Before-Commit';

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

/** One try, with no retry. Rejects if no whole answer arrives in time. */
export async function post(origin: string, call: Call, timeoutMs = 30_000): Promise<Answer> {
  const response = await fetch(origin + call.path, {
    method: 'POST',
    headers: {
      'Content-Type': 'application/json',
      ...(call.apiKey && { Authorization: `Bearer ${call.apiKey}` }),
      ...(call.key && { 'Idempotency-Key': call.key }),
      ...call.headers,
    },
    body: JSON.stringify(call.body),
    signal: AbortSignal.timeout(timeoutMs),
  });
  return {
    status: response.status,
    text: await response.text(),
    replayed: response.headers.get('Idempotent-Replayed') === 'true',
  };
}
