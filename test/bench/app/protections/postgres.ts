import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency-keys';

export { IdempotencyService as Pruner, Idempotent as Protected } from 'nestjs-idempotency-keys';
export const imports = [IdempotencyModule.forRoot({ clientId: 'merchant', prune: false })];

export function inSteps(checkout, modules) {
  const idempotency = modules.get(IdempotencyService, { strict: false });
  const step = (name, work) => idempotency.step(name, work);
  // The last write needs no step: it commits with the answer.
  return (body) => checkout(body, step, (_name, work) => work());
}
