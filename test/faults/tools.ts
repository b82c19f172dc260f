import pg from 'pg';

export const UNAVAILABLE = {
  status: 503,
  headers: { 'retry-after': '1' },
  json: { code: 'idempotency_unavailable' },
};

export const kept = async (t) => ({ charges: await t.charges(), records: await t.records() });
export const NOTHING = { charges: 0, records: 0 };

export const many = (count, make) => Promise.all(Array.from({ length: count }, (_, i) => make(i)));
export const statuses = (answers) => answers.map(({ status }) => status);

/** PL/pgSQL that fails with an SQLSTATE. */
export const raise = (code) => `RAISE EXCEPTION 'on purpose' USING ERRCODE = '${code}'`;

/** Runs `sql` in a transaction on a connection of its own. Resolves to a function that ends it. */
export async function inOtherTransaction(t, sql) {
  const client = new pg.Client(t.database.directUrl);
  await client.connect();
  await client.query(`BEGIN; ${sql}`);
  return () => client.query('ROLLBACK').then(() => client.end());
}

/** Goes through the ways in which a request can end. The handler must be `payOrDecline`. */
export async function expectEveryOutcome(t) {
  const body = { note: 'żółć 💳 \\x00 \' "', amount: 5 };
  const first = await t.post('/run', { key: 'paid', body });
  const retry = await t.post('/run', { key: 'paid', body });
  expect(first).toMatchObject({ status: 201, replayed: false, json: body });
  expect(retry).toMatchObject({ status: 201, replayed: true, text: first.text });
  expect((await t.post('/run', { key: 'paid', body: { amount: 6 } })).status).toBe(422);

  const declined = { key: 'declined', body: { amount: -1 } };
  expect(await t.post('/run', declined)).toMatchObject({ status: 500, replayed: false });
  expect(await t.post('/run', declined)).toMatchObject({ status: 500, replayed: true });

  const racing = await many(20, (i) => t.post('/run', { key: `racing-${i % 5}`, body }));
  expect(statuses(racing)).toEqual(Array(20).fill(201));
  expect(await kept(t)).toEqual({ charges: 6, records: 7 });
}

/** Writes, survives a failed inner transaction, and then throws if the amount is negative. */
export async function payOrDecline({ charges, dataSource, body }) {
  await charges.save({ amount: body.amount });
  await dataSource.transaction((manager) => manager.query('SELECT 1 / 0')).catch(() => {});
  if (body.amount < 0) throw new Error('Declined');
  return body;
}
