import { freePort, ServerProcess } from '../../libs/local-postgres/src/index.js';
import { newKey, send } from '../support/http-client.js';
import { useRedis } from '../support/redis.js';
import { sleep, until } from '../support/waiting.js';

const LEASE_MS = 1_500;
const redis = useRedis();
const processes = [];
let key;

beforeEach(() => void (key = newKey()));
afterEach(() => Promise.all(processes.splice(0).map((child) => child.abort())));

async function startInstance(store) {
  const port = await freePort();
  const url = `http://127.0.0.1:${port}`;
  const config = { port, redisPort: redis.port, store: { leaseMs: LEASE_MS, ...store } };
  const child = new ServerProcess('node', ['build/test/redis/instance.js', JSON.stringify(config)]);
  processes.push(child);
  await child.ready(() => send(url));
  const effects = () => child.output.split('effect').length - 1;
  const post = () => send(`${url}/work`, { key });
  return {
    port,
    child,
    effects,
    post,
    /** Resolves once the handler is running. */
    async begin() {
      const answer = post().catch((error) => error);
      await until(() => effects() === 1);
      return { finish: (how = 'well') => send(`${url}/finish/${how}`).then(() => answer) };
    },
    forget: async () => (await send(`${url}/keys/${key}`, { method: 'DELETE' })).json,
  };
}

const startTwo = (store) => Promise.all([startInstance(store), startInstance(store)]);

async function leaseEnded() {
  const leaseEnd = Number((await redis.client.get(`idempotency:all:${key}`)).split(' ')[2]);
  return leaseEnd < Date.now();
}

test('the owner is killed: no second run until the key is forgotten', async () => {
  const [owner, other] = await startTwo();
  await owner.begin();
  await owner.child.abort();
  await until(leaseEnded);

  const retry = await other.post();
  expect([retry.status, retry.json.code]).toEqual([409, 'idempotency_outcome_unknown']);
  expect(retry.headers['retry-after']).toBeUndefined();
  expect(other.effects()).toBe(0);
  expect(await redis.client.ttl(`idempotency:all:${key}`)).toBeGreaterThan(86_000);

  expect(await other.forget()).toBe(true);
  expect((await (await other.begin()).finish()).status).toBe(201);
});

test('a handler that outlives its lease keeps its key, even where takeovers are allowed', async () => {
  const [owner, other] = await startTwo({ runAgainAfterCrash: true });
  const work = await owner.begin();
  await sleep(2 * LEASE_MS);
  expect(await leaseEnded()).toBe(false);
  expect((await other.post()).json.code).toBe('idempotency_key_in_flight');
  expect(await other.forget()).toBe(false);

  await work.finish();
  expect((await other.post()).json).toEqual({ port: owner.port });
  expect(other.effects()).toBe(0);
});

test('a stalled owner that nobody replaced finishes as usual', async () => {
  const [owner, other] = await startTwo();
  const work = await owner.begin();
  owner.child.signal('SIGSTOP');
  await until(leaseEnded);
  expect((await other.post()).json.code).toBe('idempotency_outcome_unknown');

  owner.child.signal('SIGCONT');
  expect((await work.finish()).status).toBe(201);
  expect((await other.post()).json).toEqual({ port: owner.port });
});

test.each([
  ['overwrite', 'well', 503],
  ['release', 'try-again', 429],
])('after a takeover, the stalled owner cannot %s its successor', async (_, how, status) => {
  const [owner, successor] = await startTwo({ runAgainAfterCrash: true });
  const stalled = await owner.begin();
  owner.child.signal('SIGSTOP');
  await until(leaseEnded);
  const work = await successor.begin();
  const claimed = (await redis.client.get(`idempotency:all:${key}`)).split(' ')[1];

  owner.child.signal('SIGCONT');
  expect((await stalled.finish(how)).status).toBe(status);
  expect(await redis.client.get(`idempotency:all:${key}`)).toContain(`claim ${claimed}`);
  expect((await work.finish()).status).toBe(201);
  expect((await owner.post()).json).toEqual({ port: successor.port });
});
