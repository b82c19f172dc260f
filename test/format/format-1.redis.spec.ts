import { useRedis } from '../support/redis.js';
import { startCurrent, startReleased } from '../support/released.js';
import { formatTests, readFixture } from './side-by-side.suite.js';

const { answers, values } = readFixture().redis;
const redis = useRedis();
const apps = {};

beforeAll(async () => {
  for (const [key, value] of Object.entries(values)) {
    await redis.client.set(key, Buffer.from(value, 'latin1'), 'PX', 3_600_000);
  }
  const settings = { redisUrl: `redis://127.0.0.1:${redis.port}`, options: { waitMs: 200 } };
  apps.released = await startReleased(settings);
  apps.current = await startCurrent(settings);
  apps.forget = (key) => redis.client.del(`idempotency:alice:${key}`);
});

afterAll(() => Promise.all([apps.released?.stop(), apps.current?.stop()]));

formatTests(apps, answers);
