import { useRedis } from '../support/redis.js';
import { sealedFormatTests } from './sealed.suite.js';

const redis = useRedis();

sealedFormatTests({
  prepare: () => ({ redisUrl: redis.url }),
  insert({ clientId, key, status, body }) {
    const name = `idempotency:${encodeURIComponent(clientId)}:${encodeURIComponent(key)}`;
    const head = Buffer.from(`record 0 {"status":${status},"headers":{}}\n`);
    return redis.client.set(name, Buffer.concat([head, body]), 'PX', 3_600_000);
  },
});
