import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { useRedis } from '../support/redis.js';
import { useApp } from '../support/suite.js';
import { errorOf } from './misuse.suite.js';

const redis = useRedis();
const t = useApp({ store: () => new RedisStore(redis.client) });

test('on Redis, step() says that it needs Postgres, and runs nothing', async () => {
  expect(await errorOf(t, ({ step, work }) => step('a', work))).toMatch(/step\(\).*Postgres/);
});
