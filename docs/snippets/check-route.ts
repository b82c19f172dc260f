import type { INestApplication } from '@nestjs/common';
import { checkIdempotency, type CheckReport } from 'nestjs-idempotency-keys/testing';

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
