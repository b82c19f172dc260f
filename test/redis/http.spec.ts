import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { httpSuite } from '../http/all.suite.js';
import { useRedis } from '../support/redis.js';

const redis = useRedis();

httpSuite(() => new RedisStore(redis.client));
