import { Redis } from 'ioredis';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';

const store = new RedisStore(new Redis(process.env.REDIS_URL));

export { Idempotent as Protected } from 'nestjs-idempotency-keys';
export const imports = [IdempotencyModule.forRoot({ clientId: 'merchant', store })];
