import type { INestApplication } from '@nestjs/common';
import { contentKey, idempotentFetch, UnsettledError } from 'nestjs-idempotency-keys/client';

export async function pay(url: string, amount: number): Promise<unknown> {
  const response = await idempotentFetch(url, {
    method: 'POST',
    headers: { 'Content-Type': 'application/json' },
    body: JSON.stringify({ amount, currency: 'EUR' }),
  });
  if (!response.ok) throw new Error(`The payment was refused: ${response.status}`);
  return response.json();
}

export async function chooseKeys(
  url: string,
  body: FormData,
  order: { id: string },
): Promise<void> {
  await idempotentFetch(url, { method: 'POST', body, key: `pay-order-${order.id}` });
  await idempotentFetch(url, { method: 'POST', body, key: contentKey });
}

export async function payOrPostpone(
  url: string,
  body: string,
  retryLater: (key: string) => void,
): Promise<Response | undefined> {
  try {
    return await idempotentFetch(url, {
      method: 'POST',
      body,
      signal: AbortSignal.timeout(60_000),
    });
  } catch (error) {
    if (!(error instanceof UnsettledError)) throw error;
    retryLater(error.key);
  }
}

export function allowBrowsers(app: INestApplication, origin: string): void {
  app.enableCors({ origin, exposedHeaders: ['Idempotent-Replayed', 'Retry-After'] });
}
