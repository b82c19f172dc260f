import pg from 'pg';
import { sendPipeline } from '../../../libs/idempotency/src/postgres/connection/pipeline.js';
import { createDatabase } from '../../support/database.js';

export function pipelineTests() {
  let client;
  beforeAll(async () => {
    client = new pg.Client((await createDatabase()).directUrl);
    await client.connect();
  });
  afterAll(() => client.end());

  async function send(query, values) {
    let trips = 0;
    const count = () => trips++;
    const pipeline = { internal: [[`SELECT 'ours'`]], app: { query, values }, replies: [] };
    client.connection.on('readyForQuery', count);
    const result = await sendPipeline(client, pipeline);
    client.connection.off('readyForQuery', count);
    expect(pipeline.replies).toEqual([{ command: 'SELECT', rowCount: 1, rows: [['ours']] }]);
    return { trips, rows: rowsOf(result) };
  }
  const rowsOf = (result) => [result].flat().map(({ rows }) => rows);
  const text = 'SELECT $1::int AS n';
  const types = { getTypeParser: () => (value) => `parsed ${value}` };

  test.each([
    ['text', 1, text, [1]],
    ['an object with its values', 1, { text, values: [1] }, undefined],
    ['an object and values', 1, { text, name: undefined, rowMode: 'array', types }, [1]],
    ['two statements', 2, { text: 'SELECT 1 AS a; SELECT 2 AS b' }, undefined],
    ['pages of rows', 2, { text: 'SELECT generate_series(1, 3)', rows: 2 }, undefined],
  ])(
    'a query given as %s takes %i round trips, and gives what pg does',
    async (_, trips, query, values) => {
      const sent = await send(Object.freeze(query), values);
      expect(sent.rows).toEqual(rowsOf(await client.query(query, values)));
      expect(sent.trips).toBe(trips);
    },
  );

  test('a named query shares a round trip once it is prepared, and not if that failed', async () => {
    const query = { name: 'mine', text: 'SELECT count(*)::int FROM later' };
    await expect(send(query)).rejects.toMatchObject({ code: '42P01' });
    await client.query('CREATE TABLE later ()');
    const rows = [[{ count: 0 }]];
    expect([await send(query), await send(query)]).toEqual([
      { trips: 2, rows },
      { trips: 1, rows },
    ]);
  });
}
