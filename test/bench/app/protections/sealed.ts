import { randomBytes } from 'node:crypto';
import { IdempotencyModule } from 'nestjs-idempotency-keys';

const encryption = { keys: [randomBytes(32).toString('base64')] };

export { Idempotent as Protected } from 'nestjs-idempotency-keys';
export const imports = [
  IdempotencyModule.forRoot({ clientId: 'merchant', prune: false, encryption }),
];
