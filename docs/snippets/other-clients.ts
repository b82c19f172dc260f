import ky, { HTTPError } from 'ky';

export function payWithKy(url: string, json: object, key: string): Promise<unknown> {
  return ky
    .post(url, {
      json,
      headers: { 'Idempotency-Key': key },
      retry: {
        limit: 5,
        methods: ['post'],
        statusCodes: [408, 409, 425, 429, 500, 502, 503, 504],
        afterStatusCodes: [409, 429, 503],
        retryOnTimeout: true,
        jitter: true,
        shouldRetry: ({ error }) =>
          error instanceof HTTPError && isFinal(error) ? false : undefined,
      },
    })
    .json();
}

function isFinal({ response: { status, headers } }: HTTPError): boolean {
  return headers.has('Idempotent-Replayed') || (status === 409 && !headers.has('Retry-After'));
}
