import { parseArgs } from 'node:util';
import { LocalPostgres } from '../../../libs/local-postgres/src/index.js';
import { runPostgresDemo } from './postgres-demo.js';
import { runRedisDemo } from './redis-demo.js';

const { values } = parseArgs({ options: { redis: { type: 'boolean' } } });
const postgres = await LocalPostgres.start();
try {
  await (values.redis ? runRedisDemo : runPostgresDemo)(postgres.url);
} finally {
  await postgres.stop();
}
