import { IdempotencyModule } from 'nestjs-idempotency-keys';

export { IdempotencyService as Pruner, Idempotent as Protected } from 'nestjs-idempotency-keys';
export const imports = [IdempotencyModule.forRoot({ clientId: 'merchant', prune: false })];
