import { AsyncResource } from 'node:async_hooks';
import type { INestApplication } from '@nestjs/common';
import { checkIdempotency, type CheckReport } from 'nestjs-idempotency-keys/testing';
import type { Repository } from 'typeorm';

export async function checkPayments(
  app: INestApplication,
  payments: { count(): Promise<number> },
): Promise<CheckReport> {
  const report = await checkIdempotency(app, {
    request: { path: '/payments', headers: { authorization: 'Bearer a' }, body: { amount: 500 } },
    otherClient: { headers: { authorization: 'Bearer b' } },
    countEffects: () => payments.count(),
  });
  return report;
}

const headers = { authorization: 'Bearer a' };
declare const wallets: Repository<{ id: string; balance: number }>;
declare const withdrawals: Repository<{ amount: number }>;
declare const limiter: { schedule<T>(job: () => Promise<T>): Promise<T> };

export async function checkWithdrawals(app: INestApplication): Promise<void> {
  await wallets.save({ id: 'scarce', balance: 100 });
  await checkIdempotency(app, {
    request: { path: '/wallets/rich/withdrawals', headers, body: { amount: 1 } },
    countEffects: () => withdrawals.count(),
    race: {
      request: { path: '/wallets/scarce/withdrawals', headers, body: { amount: 100 } },
      invariant: ({ successes }) => successes <= 1,
    },
  });
}

export function withdraw(amount: number): Promise<object> {
  return limiter.schedule(AsyncResource.bind(() => withdrawals.save({ amount })));
}

export async function checkMutation(
  app: INestApplication,
  payments: { count(): Promise<number> },
): Promise<void> {
  const query = `mutation ($key: String!, $amount: Int!) {
    pay(idempotencyKey: $key, amount: $amount) { id }
  }`;
  const body = (key: string, amount: number): object => ({ query, variables: { key, amount } });
  await checkIdempotency(app, {
    request: (key) => ({ path: '/graphql', headers, body: body(key, 5) }),
    changedBody: (key) => body(key, 6),
    countEffects: () => payments.count(),
  });
}
