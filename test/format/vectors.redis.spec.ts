import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { useRedis } from '../support/redis.js';

// Two releases that run side by side must agree on these. Changing one breaks running apps.

const redis = useRedis();
beforeEach(() => redis.client.flushall());

const id = { clientId: 'a:b', key: '{é} 1%' };
const KEY = 'idempotency:a%3Ab:%7B%C3%A9%7D%201%25';
const request = { id, ttlMs: 86_400_000, timeoutMs: 60_000, patienceMs: 10_000 };
const record = {
  fingerprint: Buffer.from('00ff', 'hex'),
  answer: { status: 201, headers: { link: ['a', 'b'] }, body: Buffer.from('one\ntwo') },
};
const RECORD = '{"fingerprint":"00ff","status":201,"headers":{"link":["a","b"]}}\none\ntwo';

test('what this release writes', async () => {
  const { claim } = await new RedisStore(redis.client).claim(request);
  expect(await redis.client.keys('*')).toEqual([KEY]);
  expect(await redis.client.get(KEY)).toMatch(/^claim [\da-f-]{36} \d{13}$/);
  await claim.commit(record);
  expect((await redis.client.get(KEY)).replace(/\d{13}/, 'TIME')).toBe(`record TIME ${RECORD}`);
});

test('what this release reads', async () => {
  const store = new RedisStore(redis.client);
  await redis.client.set(KEY, `record 1700000000000 ${RECORD}`, 'PX', 60_000);
  expect(await store.find(id)).toMatchObject({
    record: { ...record, createdAt: new Date(1_700_000_000_000) },
  });
  await redis.client.set(KEY, 'claim someone 9000000000000');
  expect(await store.claim(request)).toEqual({ state: 'in_flight' });
  await redis.client.set(KEY, 'claim someone 1700000000000');
  expect(await store.claim(request)).toEqual({ state: 'unknown' });
});

test('prefixes keep two apps apart', async () => {
  for (const prefix of ['one:', 'two:']) {
    const { claim } = await new RedisStore(redis.client, { prefix }).claim(request);
    await claim.commit(record);
  }
  expect(await redis.client.dbsize()).toBe(2);
});

test("another app's value is an error, and is left alone", async () => {
  await redis.client.set(KEY, 'a session');
  await expect(new RedisStore(redis.client).claim(request)).rejects.toThrow('other than a record');
  expect(await redis.client.get(KEY)).toBe('a session');
});

test.each([
  [{ leaseMs: 0 }, '"leaseMs" must be an integer'],
  [{ prefix: 1 }, '"prefix" must be text'],
  [{ runAgainAfterCrash: 'false' }, '"runAgainAfterCrash" must be true or false'],
  [{ ttlMs: 1 }, 'unknown option "ttlMs"'],
])('%j is refused by name', (options, message) => {
  expect(() => new RedisStore(redis.client, options)).toThrow(message);
});

test('a URL is no client', () => {
  expect(() => new RedisStore('redis://127.0.0.1')).toThrow('must be an ioredis Redis or Cluster');
});
