import assert from 'node:assert/strict';
import { newKey } from '../support/http-client.js';
import { until } from '../support/waiting.js';

/**
 * Checks that a route's `writes` and its answer commit together or not at all. The route must throw
 * a 400 after its writes when the query has `fail`. Uses `assert`, to run outside Jest too.
 */
export async function expectOneTransaction(t, path, writes, request = {}) {
  await t.reset();
  assert.equal((await t.post(`${path}?fail=1`, request)).status, 400);
  assert.equal(await t.charges(), 0);

  // If the writes had a commit of their own, they would outlive the record's failure.
  await t.sql('ALTER TABLE idempotency_keys ADD CONSTRAINT refuse CHECK (false) NOT VALID');
  assert.equal((await t.post(path, request)).status, 500);
  await t.sql('ALTER TABLE idempotency_keys DROP CONSTRAINT refuse');
  assert.equal(await t.charges(), 0);

  const key = newKey();
  const [first, second] = [
    await t.post(path, { key, ...request }),
    await t.post(path, { key, ...request }),
  ];
  assert.deepEqual([first.status, second.status, second.replayed], [201, 201, true]);
  assert.equal(await t.charges(), writes);
  await until(async () => (await t.openTransactions()) === 0);
}
