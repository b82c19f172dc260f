// Format 3 is format 2 with typed results. A change here strands those that users have stored.
import { hash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { createDatabase } from '../support/database.js';
import { newKey } from '../support/http-client.js';
import { startCurrent, startReleased } from '../support/released.js';

const fixture = JSON.parse(readFileSync('test/format/format-2-results.json', 'utf8'));

const STORED = {
  plain: '{"id":7,"note":"é"}',
  typed:
    '3\x01{"value":[0],"nodes":[["object",[["at",[1]],["bytes",[2]],["card",[3]]]],["date","0"],' +
    '["bytes","YQ=="],["object",[["number","4242424242424242"],["code"]],"class:Card"]]}',
};

/** What the handler gets. */
const SEEN = {
  plain: "{ id: 7, note: 'é' }",
  typed:
    "{ at: 1970-01-01T00:00:00.000Z, bytes: <Buffer 61>, card: Card { number: '4242424242424242' } }",
  asJson:
    "{ at: '1970-01-01T00:00:00.000Z', bytes: { type: 'Buffer', data: [ 97 ] }, card: { number: '4242424242424242' } }",
};

describe.each(['clear', 'sealed'])('%s', (kind) => {
  const { options, tables } = fixture[kind];
  let database, released, current;
  const sql = (text, values) => queryOnce(database.directUrl, text, values);
  const steps = (app, key, result, headers) =>
    app.post('/steps', { key, body: { result }, headers });
  const interrupt = (app, key, result) => steps(app, key, result, { 'x-fail': '1' });
  const run = (app, key, result) => app.post('/result', { body: { key, result } });

  beforeAll(async () => {
    database = await createDatabase();
    // As in an upgrade, the release has made the tables and filled them before the new code starts.
    released = await startReleased({ database, options });
    for (const [table, rows] of Object.entries(tables)) {
      const insert = `INSERT INTO ${table} SELECT * FROM json_populate_recordset(NULL::${table}, $1)`;
      await sql(insert, [JSON.stringify(rows)]);
    }
    current = await startCurrent({ database, options: { ...options, vary: ['x-tenant'] } });
  });
  afterAll(() => Promise.all([released?.stop(), current?.stop()]));

  test("a tenant's request from the release still matches, and the release never runs ours again", async () => {
    const [finished, begun, ours] = [newKey(), newKey(), newKey()];
    const send = (app, key, more) => steps(app, key, 'plain', { 'x-tenant': 'a', ...more });
    const { text } = await send(released, finished);
    expect(await send(current, finished)).toMatchObject({ replayed: true, text });
    await send(released, begun, { 'x-fail': '1' });
    expect((await send(current, begun)).status).toBe(201);
    await send(current, ours);
    expect((await send(released, ours)).status).toBe(422);
  });

  test('results of format 2 open as the JSON that they are, and the call keeps its key', async () => {
    const key = hash('sha256', `["step","${tables.idempotency_steps[0].operation_id}","charge"]`);
    expect((await steps(current, 'old', 'typed')).json).toEqual({ first: SEEN.asJson, key });
    expect((await run(current, 'old', 'typed')).json).toEqual({ first: SEEN.asJson });
  });

  test.each(['plain', 'typed'])('a %s result is written as it is pinned here', async (result) => {
    const key = newKey();
    await interrupt(current, key, result);
    const [row] = await sql(
      'SELECT result FROM idempotency_steps WHERE key = $1 AND position = 0',
      [key],
    );
    const sealedStart = result === 'typed' ? '3\x01\0\x01' : '\0\x01';
    if (kind === 'clear') expect(row.result.toString()).toBe(STORED[result]);
    else expect(row.result.toString('latin1', 0, sealedStart.length)).toBe(sealedStart);
    expect((await steps(current, key, result)).json.first).toBe(SEEN[result]);
  });

  test('each resumes a plain operation that the other began, and replays its run()', async () => {
    for (const [first, second] of [
      [current, released],
      [released, current],
    ]) {
      const key = newKey();
      await interrupt(first, key, 'plain');
      expect((await steps(second, key, 'plain')).json.first).toBe(SEEN.plain);
      await run(first, key, 'plain');
      expect((await run(second, key, 'typed')).json.first).toBe(SEEN.plain);
    }
  });

  test('the release asks for a retry of an operation with a typed result, and runs nothing', async () => {
    const [key, before] = [newKey(), await released.state()];
    await interrupt(current, key, 'typed');
    const { status, json } = await steps(released, key, 'typed');
    expect([status, json.code]).toEqual([503, 'idempotency_unavailable']);
    const { text } = await steps(current, key, 'typed');
    expect(await steps(released, key, 'typed')).toMatchObject({ status: 201, text });
    expect(await released.state()).toEqual(before);
  });

  test("the release's run() throws on a typed result, and runs nothing", async () => {
    const [key, before] = [newKey(), await released.state()];
    await run(current, key, 'typed');
    expect((await run(released, key, 'typed')).status).toBe(500);
    expect(await released.state()).toEqual(before);
    expect((await run(current, key, 'plain')).json.first).toBe(SEEN.typed);
  });
});
