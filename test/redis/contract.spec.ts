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

test.each([0, 40_000, 990_000])('a lease may end %d ms after a round million', async (rest) => {
  const client = redis.connect();
  const now = Number((await client.time())[0]) * 1000;
  const leaseMs = 2e6 - (now % 1e6) + rest;
  const id = { clientId: 'a', key: `lease-${rest}` };
  const terms = { id, ttlMs: 1_000, timeoutMs: 1_000, patienceMs: 1_000 };
  const { claim } = await new RedisStore(client, { leaseMs }).claim(terms);
  const leaseEnd = Number((await client.get(`idempotency:a:${id.key}`)).split(' ')[2]);
  await claim.release();
  expect(leaseEnd - leaseMs - now).toBeGreaterThanOrEqual(0);
  expect(leaseEnd - leaseMs - now).toBeLessThan(30_000);
});
