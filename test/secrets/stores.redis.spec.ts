import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { useRedis } from '../support/redis.js';
import { erasureTests } from './erasure.suite.js';
import { rawRecordsOf, useFleet } from './fleet.js';
import { sealingTests } from './sealing.suite.js';

const redis = useRedis();
const store = () => new RedisStore(redis.client);
const fleet = useFleet(store);

sealingTests(fleet, rawRecordsOf(store));
erasureTests(fleet);
