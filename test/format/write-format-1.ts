// Writes format-1.json: what the release answers to each call, and what it stores in each store.
// After `npm run build`: node build/test/format/write-format-1.js && npm run format
import { writeFile } from 'node:fs/promises';
import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';
import { startRedis } from '../support/redis.js';
import { RELEASE, startReleased } from '../support/released.js';
import { CALLS } from './calls.js';
import { CREATE_CHARGES, FIXTURE } from './suite/side-by-side.js';

// A hundred years, so that the rows can be loaded as they are.
const options = { ttlMs: 100 * 365 * 86_400_000 };

async function answersOf(settings) {
  const app = await startReleased({ ...settings, options });
  const answers = {};
  for (const [name, call] of Object.entries(CALLS)) answers[name] = await call(app, name);
  await app.stop();
  return answers;
}

async function onPostgres() {
  const database = await LocalPostgres.start();
  await queryOnce(database.url, CREATE_CHARGES);
  const answers = await answersOf({ database });
  const rows = await queryOnce(
    database.url,
    `SELECT client_id, key, fingerprint::text, status, headers::text, body::text,
       created_at::text, expires_at::text FROM idempotency_keys ORDER BY created_at`,
  );
  await database.stop();
  return { answers, rows };
}

async function onRedis() {
  const redis = await startRedis();
  const client = redis.connect();
  const answers = await answersOf({ redisUrl: `redis://127.0.0.1:${redis.port}` });
  const values = {};
  for (const key of (await client.keys('*')).sort()) {
    values[key] = (await client.getBuffer(key)).toString('latin1');
  }
  await redis.stop();
  return { answers, values };
}

const fixture = { writtenBy: RELEASE, postgres: await onPostgres(), redis: await onRedis() };
await writeFile(FIXTURE, JSON.stringify(fixture, null, 2));
