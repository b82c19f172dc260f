// Format 2 is format 1 with unfinished operations. A change here strands those that users have stored.
import { readFileSync } from 'node:fs';
import { SAME_HOST } from '../support/released.js';
import { useApp } from '../support/suite.js';

const fixture = JSON.parse(readFileSync('test/format/format-2.json', 'utf8'));

/** `printf '["step","<operation_id>","charge"]' | sha256sum` */
const CHARGE_KEY = '04aac19ccdd037a26e849a028e37669057f1e0b0521789fbdc179c055fe0d356';
const REQUEST = { key: 'half-done', headers: SAME_HOST, body: { amount: 100 } };

const t = useApp();
const load = async () => {
  for (const [table, rows] of Object.entries(fixture)) {
    await t.sql(`INSERT INTO ${table} SELECT * FROM json_populate_recordset(NULL::${table}, $1)`, [
      JSON.stringify(rows),
    ]);
  }
};
beforeEach(() => t.sql('DELETE FROM idempotency_steps'));

const checkout =
  (charge, options?) =>
  async ({ idempotency }) => [
    await idempotency.step('order', () => ({ id: 7, note: 'é' })),
    await idempotency.step('charge', charge, options),
  ];
const noAnswer = () => Promise.reject(new Error('No answer'));

test("the steps table's columns", async () => {
  const columns = await t.sql(`SELECT attname || ' ' || atttypid::regtype AS text FROM pg_attribute
      WHERE attrelid = 'idempotency_steps'::regclass AND attnum > 0 ORDER BY attnum`);
  expect(
    columns.map(({ text }) => text.replace('timestamp with time zone', 'time')).join(', '),
  ).toBe(
    'client_id text, key text, position integer, name text, operation_id uuid, route text, ' +
      'fingerprint bytea, result bytea, started_at time, finished_at time, expires_at time',
  );
});

test('an operation that fails in its second step writes the stored rows', async () => {
  t.script.handler = checkout(noAnswer);
  await t.post('/run', REQUEST);
  const varies = (name, value) =>
    name === 'operation_id' || (name.endsWith('_at') && /^\d/.test(value));
  for (const [table, rows] of Object.entries(fixture)) {
    const written = await t.sql(
      `SELECT to_json(stored) AS row FROM ${table} stored ORDER BY to_json(stored)->>'position'`,
    );
    const fixed = (row) =>
      Object.entries(row).map(([name, value]) => [name, varies(name, value) || value]);
    expect(written.map(({ row }) => fixed(row))).toEqual(rows.map(fixed));
  }
});

test('the stored operation is listed, refuses another body, and resumes with its step key', async () => {
  await load();
  expect(await t.idempotency.unfinished()).toMatchObject([
    {
      ...{ clientId: 'alice', key: 'half-done', route: 'Scripted.run' },
      ...{
        startedAt: new Date('2026-01-01T00:00:00Z'),
        updatedAt: new Date('2026-01-01T00:00:02Z'),
      },
      steps: [
        { name: 'order', result: { id: 7, note: 'é' } },
        { name: 'charge', key: CHARGE_KEY },
      ],
    },
  ]);
  expect((await t.post('/run', { ...REQUEST, body: { amount: 5000 } })).status).toBe(422);
  t.script.handler = checkout(noAnswer, { recover: ({ key }) => key });
  expect((await t.post('/run', REQUEST)).json).toEqual([{ id: 7, note: 'é' }, CHARGE_KEY]);
});
