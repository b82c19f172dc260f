import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { logs } from '../support/app.js';
import { startRedis } from '../support/redis.js';
import { closeApps, oneApp } from '../support/suite.js';
import { sleep, until } from '../support/waiting.js';

let redis;
afterEach(() => closeApps().then(() => redis.stop()));

const startApp = (options?, client = redis.connect()) =>
  oneApp({ store: () => new RedisStore(client, options) });

test.each([
  [{ 'maxmemory-policy': 'volatile-lru' }, 'maxmemory-policy is volatile-lru'],
  [{ appendonly: 'no' }, 'appendonly is not on'],
  [
    { appendonly: 'no', 'maxmemory-policy': 'allkeys-lfu' },
    /allkeys-lfu.*appendonly.*allowKeyLoss/,
  ],
  [{ appendonly: 'no', 'rename-command': ['CONFIG', ''] }, 'appendonly is not on'],
])('on %j the app starts only with allowKeyLoss', async (settings, message) => {
  redis = await startRedis(settings);
  await expect(startApp()).rejects.toThrow(message);
  expect((await (await startApp({ allowKeyLoss: true })).post('/run')).status).toBe(201);
});

test('a safe Redis needs no CONFIG', async () => {
  redis = await startRedis({ 'rename-command': ['CONFIG', ''] });
  expect((await (await startApp()).post('/run')).status).toBe(201);
});

test('a Redis that will not show its settings is refused', async () => {
  redis = await startRedis();
  await redis.connect().acl('SETUSER', 'default', '-info');
  const store = new RedisStore(redis.connect({ enableReadyCheck: false }));
  await expect(store.open()).rejects.toThrow('refuses INFO');
});

test.each([{ lazyConnect: true }, { enableOfflineQueue: false }, { protocol: 2 }])(
  'a client with %j is checked too',
  async (options) => {
    redis = await startRedis({ appendonly: 'no' });
    await expect(new RedisStore(redis.connect(options)).open()).rejects.toThrow('appendonly');
  },
);

test('a lazy client is left for the app to connect', async () => {
  redis = await startRedis();
  const client = redis.connect({ lazyConnect: true });
  const t = await startApp({}, client);
  await client.connect();
  expect((await t.post('/run')).status).toBe(201);
});

test('the start waits for a Redis that is coming up', async () => {
  redis = await startRedis({ appendonly: 'no' });
  await redis.kill();
  const refused = expect(new RedisStore(redis.connect()).open()).rejects.toThrow('appendonly');
  await sleep(200).then(redis.start);
  await refused;
});

test('an app starts while Redis is away, and runs nothing until the settings are right', async () => {
  redis = await startRedis({ appendonly: 'no' });
  await redis.kill();
  const client = redis.connect();
  const t = await startApp({}, client);
  expect(logs.join()).toContain('Redis does not answer');
  await redis.start();
  await until(() => client.status === 'ready');
  expect([(await t.post('/run')).status, t.script.runs]).toEqual([503, 0]);

  await client.config('SET', 'appendonly', 'yes');
  expect((await t.post('/run')).status).toBe(201);
});

test('a setting that changes later stops requests, and the log names it', async () => {
  redis = await startRedis();
  const [t, admin] = [await startApp(), redis.connect()];
  await admin.config('SET', 'maxmemory-policy', 'volatile-ttl');
  await until(async () => (await t.post('/run')).status === 503);
  expect(logs.join()).toContain('maxmemory-policy is volatile-ttl');

  await admin.config('SET', 'maxmemory-policy', 'noeviction');
  expect((await t.post('/run')).status).toBe(201);
});
