import { NodeIdempotencyModule } from '@node-idempotency/nestjs';

const storage = { adapter: 'redis', options: { url: process.env.REDIS_URL } };

export { Idempotent as Protected } from '@node-idempotency/nestjs';
export const imports = [NodeIdempotencyModule.forRootAsync({ storage })];
