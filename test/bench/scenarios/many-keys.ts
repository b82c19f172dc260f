import assert from 'node:assert/strict';
import { POSTGRES } from '../contenders.js';
import { whole } from '../markdown.js';
import { compare } from '../race.js';
import { seedKeys } from '../stored-keys.js';

async function compareTables(lab, empty, full) {
  const { storedKeys } = lab.plan;
  for (const app of [empty, full]) await lab.warmUp(app);
  await empty.sql('TRUNCATE idempotency_keys');
  await seedKeys(full, storedKeys, '5 hours');
  const [{ count }] = await full.sql('SELECT count(*)::int FROM idempotency_keys');
  assert.ok(count > storedKeys, `Only ${count} keys are stored`);

  const name = `${whole(storedKeys)} stored keys`;
  const text = await compare(
    lab,
    [
      { name: 'starting with none', runs: [{ app: empty, job: {} }] },
      { name, runs: [{ app: full, job: {} }] },
    ],
    { longerTurns: 3 },
  );
  // Its dirty pages and its share of the cache must not weigh on later scenarios.
  await full.sql('TRUNCATE idempotency_keys');
  return {
    title: 'A large table',
    about: 'First calls on Postgres with random keys, straight after a checkpoint.',
    text,
  };
}

export const manyKeys = (lab) =>
  lab.withNewApp(POSTGRES, (empty) =>
    lab.withNewApp(POSTGRES, (full) => compareTables(lab, empty, full)),
  );
