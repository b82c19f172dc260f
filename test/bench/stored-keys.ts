import { randomUUID } from 'node:crypto';

/** Sends `count` new keys once each, and resolves to the job that replays them. */
export async function storeKeys(app, count, job = {}) {
  const keys = Array.from({ length: count }, () => randomUUID());
  await app.load({ ...job, keys, requests: count });
  return { ...job, keys, areKeysStored: true };
}

/**
 * Adds copies of a record that the app stored, which expire in the hour after `expiringIn`. Their
 * keys cover the range of UUIDs evenly, so new keys land all over the index.
 */
export async function seedKeys(app, count, expiringIn) {
  await app.sql(
    `INSERT INTO idempotency_keys
       (client_id, key, fingerprint, status, headers, body, created_at, expires_at)
     SELECT client_id, (lpad(to_hex(n * 4294967295 / $1), 8, '0') || right(key, -8)), fingerprint,
            status, headers, body, created_at, now() + $2::interval + interval '1 hour' * n / $1
     FROM (SELECT * FROM idempotency_keys LIMIT 1) AS record, generate_series(1, $1::bigint) AS n`,
    [count, expiringIn],
  );
  await app.sql('VACUUM ANALYZE idempotency_keys');
  await app.sql('CHECKPOINT');
}
