import { checkIdempotency } from 'nestjs-idempotency-keys/testing';

/** Checks a scripted route, whose effects are its charges. */
export const check = (t, options?, path = '/run') =>
  checkIdempotency(t.app, {
    request: { path, headers: { 'X-Client': 'alice' }, body: { amount: 5 } },
    otherClient: { headers: { 'x-client': 'bob' } },
    countEffects: t.charges,
    ...options,
  });

/** The lines of the error, by check. */
export async function problemsOf(checking) {
  const { message } = await checking.catch((error) => error);
  expect(message).toMatch(/^The route is not safe to retry:/);
  return Object.fromEntries([...message.matchAll(/^- (.+?): (.*)/gm)].map((line) => line.slice(1)));
}
