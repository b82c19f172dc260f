import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { useRedis } from '../support/redis.js';
import { claim, finish } from './keys.js';

const redis = useRedis();
beforeEach(() => redis.client.flushall());

test.each([{}, { keyPrefix: '[a]:', stringNumbers: true, enableAutoPipelining: true }])(
  'finished and unknown keys go, and a live claim stays: %j',
  async (options) => {
    const store = new RedisStore(redis.connect(options));
    await finish(store, 'alice', 'finished:1');
    await (await claim(store, 'alice', 'unknown')).abandon();
    const live = await claim(store, 'alice', 'live');
    expect(await store.forgetClient('alice')).toBe(2);
    expect(await redis.client.keys('*')).toEqual([expect.stringMatching(/:live$/)]);
    await live.release();
  },
);

test('many keys go in several batches', async () => {
  const store = new RedisStore(redis.client);
  // All at once, they could outlast the store's timeout on a busy machine.
  for (let round = 0; round < 25; round++)
    await Promise.all(
      Array.from({ length: 100 }, (_, i) => finish(store, 'alice', `${round} ${i}`)),
    );
  await redis.client.config('RESETSTAT');
  expect([await store.forgetClient('alice'), await redis.client.dbsize()]).toEqual([2_500, 0]);
  expect(await redis.client.info('commandstats')).toMatch(/cmdstat_scan:calls=[3-9],/);
});

test('glob characters in prefixes and ids stay text', async () => {
  const texts = ['a', 'ab', 'a:', '*', 'a*', '?', '[a]', '\\', '\\a', 'é'];
  const owners = texts.flatMap((prefix) =>
    texts.map((id) => [new RedisStore(redis.client, { prefix: `${prefix}/` }), id]),
  );
  for (const [store, id] of owners) await finish(store, id, 'k');
  for (const [store, id] of owners) expect(await store.forgetClient(id)).toBe(1);
});

test("a longer prefix's keys, and values that are no records, are left alone", async () => {
  await finish(new RedisStore(redis.client, { prefix: 'idempotency:eu:' }), 'alice', 'k');
  await redis.client.set('idempotency:eu:text', 'a session');
  await redis.client.hset('idempotency:eu:hash', 'a', 'b');
  expect(await new RedisStore(redis.client).forgetClient('eu')).toBe(0);
  expect(await redis.client.dbsize()).toBe(3);
});
