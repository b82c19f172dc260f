import type { INestApplication } from '@nestjs/common';
import { contentKey, idempotentFetch, UnsettledError } from 'nestjs-idempotency-keys/client';

type Result =
  | { state: 'paid'; payment: unknown }
  | { state: 'needs_review'; key: string }
  | { state: 'refused'; status: number };

export async function pay(url: string, order: { id: string; amount: number }): Promise<Result> {
  const key = `pay-order-${order.id}`;
  const response = await idempotentFetch(url, {
    method: 'POST',
    headers: { 'Content-Type': 'application/json' },
    body: JSON.stringify({ amount: order.amount, currency: 'EUR' }),
    key,
  });
  if (response.ok) return { state: 'paid', payment: await response.json() };
  // A stored 5xx: the card may have been charged. Find out before you pay with another key.
  if (response.status >= 500) return { state: 'needs_review', key };
  return { state: 'refused', status: response.status };
}

export async function keyByContent(url: string, body: FormData): Promise<void> {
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
