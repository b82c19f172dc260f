import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

afterEach(closeApps);

test('200 consecutive keys at SERIALIZABLE do not conflict through the key table', async () => {
  const t = await oneApp({ route: { isolationLevel: 'SERIALIZABLE' } });
  t.script.handler = ({ charges }) => charges.insert({}).then(() => sleep(2));
  const keys = Array.from({ length: 200 }, (_, i) => `order-${String(i).padStart(3, '0')}`);
  const answers = await Promise.all(keys.map((key) => t.post('/run', { key })));
  expect(answers.filter((answer) => answer.status !== 201)).toEqual([]);
});

test('a real serialization failure is answered 503 and never stored', async () => {
  const [t, held, keys] = [
    await oneApp({ route: { isolationLevel: 'SERIALIZABLE' } }),
    gate(),
    [newKey(), newKey()],
  ];
  let reads = 0;
  t.script.handler = async ({ charges }) => {
    const amount = await charges.count();
    reads++;
    await held.pass();
    await charges.insert({ amount });
  };
  const racing = Promise.all(keys.map((key) => t.post('/run', { key })));
  await until(() => reads === 2);
  held.open();
  expect((await racing).map((answer) => answer.status).sort()).toEqual([201, 503]);
  for (const key of keys) expect((await t.post('/run', { key })).status).toBe(201);
  expect(await t.sql('SELECT amount FROM charges ORDER BY 1')).toEqual([
    { amount: 0 },
    { amount: 1 },
  ]);
});

describe.each(['READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'])('at %s', (isolationLevel) => {
  test('a duplicate whose snapshot is older than the first commit does not run', async () => {
    const [one, held, key] = [await oneApp({ route: { isolationLevel } }), gate(), newKey()];
    // Its sessions find this function first, which parks them between their snapshot and their lock.
    await one.sql(`CREATE SCHEMA slow;
        CREATE FUNCTION slow.pg_try_advisory_lock(id bigint) RETURNS boolean LANGUAGE sql AS
          'SELECT pg_advisory_lock(id); SELECT true'`);
    const name = new URL(one.database.url).pathname.slice(1);
    await one.sql(`ALTER DATABASE ${name} SET search_path = public, slow, pg_catalog`);
    const two = await oneApp({
      route: { isolationLevel },
      database: one.database,
      typeorm: { url: one.database.directUrl },
    });

    one.script.handler = ({ charges }) => charges.insert({}).then(held.pass);
    const first = one.post('/run', { key });
    await held.reached;
    const second = two.post('/run', { key });
    await until(() =>
      one.count(`pg_stat_activity WHERE datname = '${name}' AND wait_event = 'advisory'`),
    );
    held.open();
    await first;
    expect([(await second).replayed, two.script.runs]).toEqual([true, 0]);
  });

  test('an expired key is reused, and then replayed', async () => {
    const [t, key] = [await oneApp({ route: { isolationLevel } }), newKey()];
    await t.post('/run', { key });
    await t.sql('UPDATE idempotency_keys SET expires_at = now()');
    const answers = [await t.post('/run', { key }), await t.post('/run', { key })];
    expect([answers.map((answer) => answer.replayed), await t.charges()]).toEqual([
      [false, true],
      2,
    ]);
  });
});
