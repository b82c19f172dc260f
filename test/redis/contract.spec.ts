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
])('the Redis store on %s', (_, options) => {
  const store = () => new RedisStore(redis.connect(options));
  for (const { name, run } of storeContract({ store, rollsBack: false })) test(name, run);
});
