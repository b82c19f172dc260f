import { until } from '../support/waiting.js';

/** Each step writes a row that holds its number, its step key and its operation's key. */
export const threeSteps =
  (at = () => {}) =>
  async ({ idempotency, charges, request }) => {
    const operation = request.headers['idempotency-key'];
    const ids = [];
    for (const amount of [1, 2, 3]) {
      const work = async ({ key }) => {
        await at(operation, `in step ${amount}`, key);
        return (await charges.save({ amount, reference: `${operation}/${key}` })).id;
      };
      ids.push(await idempotency.step(`step ${amount}`, work));
    }
    return [...ids, (await charges.save({ amount: 4, reference: `${operation}/` })).id];
  };

/** In order, with how many rows are there once each has committed. */
const COMMITS = [
  ['the start of step 1', 0],
  ['the end of step 1', 1],
  ['the start of step 2', 1],
  ['the end of step 2', 2],
  ['the start of step 3', 2],
  ['the end of step 3', 3],
  ['the answer', 4],
];

export const BOUNDARIES = COMMITS.flatMap(([commit, rows], index) => [
  { when: 'before', commit, index, rows: COMMITS[index - 1]?.[1] ?? 0 },
  { when: 'after', commit, index, rows },
]);

export const rowsOf = (t, key) =>
  t.sql(
    `SELECT id, amount, split_part(reference, '/', 2) AS "stepKey" FROM charges
     WHERE split_part(reference, '/', 1) = $1 ORDER BY amount`,
    [key],
  );

/** Retries an operation that stopped at `boundary`. `sent` has the step keys that it used until then. */
export async function expectToResume(t, key, { when, index, rows }, sent) {
  const left = await rowsOf(t, key);
  expect(left).toHaveLength(rows);
  const isFinished = rows === 4;
  const state = isFinished
    ? 'finished'
    : index === 0 && when === 'before'
      ? undefined
      : 'unfinished';
  // An instance that has lost its lock connection takes its keys again, for a moment.
  await until(async () => (await t.idempotency.find({ clientId: 'alice', key }))?.state === state);

  const request = { key, headers: { host: 'api.test' } };
  if (state)
    expect((await t.post('/run', { ...request, body: { amount: 5000 } })).status).toBe(422);
  const ran = [];
  t.script.handler = threeSteps((_, point) => ran.push(point));
  const retry = await t.post('/run', request);
  expect([retry.status, retry.replayed]).toEqual([201, isFinished]);
  expect(ran).toEqual(['in step 1', 'in step 2', 'in step 3'].slice(rows));

  const all = await rowsOf(t, key);
  expect(all.map(({ id, amount }) => [id, amount])).toEqual(retry.json.map((id, n) => [id, n + 1]));
  expect(all.slice(0, rows)).toEqual(left);
  expect(all.map(({ stepKey }) => stepKey).slice(0, sent.length)).toEqual(sent);
  expect(await t.count('idempotency_steps WHERE key = $1', [key])).toBe(0);
}
