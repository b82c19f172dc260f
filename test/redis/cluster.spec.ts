import { Cluster } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { storeContract } from 'nestjs-idempotency-keys/testing';
import { freePort } from '../../libs/local-postgres/src/index.js';
import { newKey } from '../support/http-client.js';
import { startRedis } from '../support/redis.js';
import { closeApps, oneApp } from '../support/suite.js';
import { until } from '../support/waiting.js';
import { finish } from './keys.js';

const SLOTS = [
  [0, 5460],
  [5461, 10922],
  [10923, 16383],
];
const nodes = [];
const clients = [];
let cluster;

function connect(options?) {
  clients.push(new Cluster([{ host: '127.0.0.1', port: nodes[0].port }], options));
  return clients.at(-1).on('error', () => {});
}

beforeAll(async () => {
  for (const slots of SLOTS) {
    const bus = await freePort();
    const node = await startRedis({ 'cluster-enabled': 'yes', 'cluster-port': bus });
    const client = node.connect();
    await client.cluster('ADDSLOTSRANGE', ...slots);
    for (const other of nodes) await client.cluster('MEET', '127.0.0.1', other.port, other.bus);
    nodes.push({ ...node, bus, client });
  }
  for (const { client } of nodes) {
    await until(async () => (await client.cluster('INFO')).includes('cluster_state:ok'), 40_000);
  }
  cluster = connect();
});
afterEach(closeApps);
afterAll(async () => {
  for (const client of clients) client.disconnect();
  for (const node of nodes) await node.stop();
});

const store = () => new RedisStore(cluster);

for (const { name, run } of storeContract({ store, rollsBack: false })) test(name, run);

test('keys spread over all three nodes, hash tags or not, and replay after a script flush', async () => {
  const t = await oneApp({ store });
  const requests = Array.from({ length: 60 }, () => ({ client: '{one}', key: `{a}${newKey()}` }));
  for (const { client } of nodes) await client.flushall();
  for (const request of requests) await t.post('/run', request);

  for (const { client } of nodes) {
    expect(await client.dbsize()).toBeGreaterThan(0);
    await client.script('FLUSH');
  }
  for (const request of requests) expect((await t.post('/run', request)).replayed).toBe(true);
  expect(t.script.runs).toBe(60);
});

test.each([{}, { lazyConnect: true }, { enableOfflineQueue: false }])(
  'one master that may evict keys stops the start: %j',
  async (options) => {
    await nodes[2].client.config('SET', 'maxmemory-policy', 'allkeys-lru');
    const opening = new RedisStore(connect(options)).open();
    await expect(
      opening.finally(() => nodes[2].client.config('SET', 'maxmemory-policy', 'noeviction')),
    ).rejects.toThrow('maxmemory-policy is allkeys-lru');
  },
);

test.each([
  {},
  { keyPrefix: 'a*:' },
  { redisOptions: { keyPrefix: 'b:' }, enableAutoPipelining: true },
])('forgetClient() reaches every master: %j', async (options) => {
  const writer = new RedisStore(connect(options));
  for (let i = 0; i < 30; i++) await finish(writer, 'leaver', `k${i}`);
  expect(await new RedisStore(connect(options)).forgetClient('leaver')).toBe(30);
  for (const { client } of nodes) expect(await client.keys('*leaver*')).toEqual([]);
});

test('forgetClient() fails while a master is away, and does not pass over its keys', async () => {
  await nodes[2].kill();
  await until(() => cluster.nodes('master').length === 2);
  await expect(store().forgetClient('leaver')).rejects.toThrow('master');
});
