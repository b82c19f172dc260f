import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { storeContract } from 'nestjs-idempotency-keys/testing';
import { useRedis } from '../support/redis.js';

const redis = useRedis();

describe.each([
  ['a plain client', {}],
  [
    'a client with a key prefix and auto-pipelining',
    { keyPrefix: 'a:', enableAutoPipelining: true },
  ],
  [
    'a lazy RESP2 client with numbers as text',
    { lazyConnect: true, protocol: 2, stringNumbers: true },
  ],
  [
    'a RESP3 client with numbers as text',
    { protocol: 3, replyMapping: 'resp3', stringNumbers: true },
  ],
])('the Redis store on %s', (_, options) => {
  const store = () => new RedisStore(redis.connect(options));
  for (const { name, run } of storeContract({ store, rollsBack: false })) test(name, run);
});
