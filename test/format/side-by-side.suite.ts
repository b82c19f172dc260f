import { readFileSync } from 'node:fs';
import { newKey } from '../support/http-client.js';
import { until } from '../support/waiting.js';
import { CALLS } from './calls.js';

const FIXTURE = 'test/format/format-1.json';
export const CREATE_CHARGES = 'CREATE TABLE charges (id serial PRIMARY KEY, amount int)';

export const readFixture = () => JSON.parse(readFileSync(FIXTURE, 'utf8'));

async function expectReplay(app, call, key, answer) {
  const before = await app.state();
  expect(await call(app, key)).toEqual(answer);
  expect(await app.state()).toEqual(before);
}

/** `apps` has `released` and `current`, on one store that holds the fixture's records. */
export function formatTests(apps, answers) {
  test.each(Object.keys(CALLS))('the stored "%s" of format 1 is replayed', (name) =>
    expectReplay(apps.current, CALLS[name], name, answers[name]),
  );

  test('another body under a key of format 1 is refused', async () => {
    const answer = await apps.current.post('/fail', { key: 'declined', body: { status: 400 } });
    expect([answer.status, answer.json.code]).toEqual([422, 'idempotency_key_reused']);
  });

  test('the key for an outside call is the one that the release derives', async () => {
    const derivedKey = (app) => app.post('/run', { key }).then(({ json }) => json.derivedKey);
    const key = newKey();
    const theirs = await derivedKey(apps.released);
    await apps.forget(key);
    const before = await apps.current.state();
    expect(await derivedKey(apps.current)).toBe(theirs);
    expect((await apps.current.state()).runs).toBe(before.runs + 1);
  });

  describe.each([
    ['released', 'current'],
    ['current', 'released'],
  ])('the %s code runs a key, and the %s code', (first, second) => {
    afterEach(() => apps[first].resume());

    test.each(Object.keys(CALLS))('replays its "%s"', async (name) => {
      const [key, before] = [newKey(), await apps[first].state()];
      const answer = await CALLS[name](apps[first], key);
      expect((await apps[first].state()).runs).toBe(before.runs + 1);
      await expectReplay(apps[second], CALLS[name], key, answer);
    });

    test.each(['before', 'after'])('is kept out %s its first statement', async (when) => {
      const [key, before] = [newKey(), await apps[second].state()];
      const running = apps[first].post('/run', { key, headers: { 'x-hold': when } });
      await until(async () => (await apps[first].state()).held);
      const refused = await apps[second].post('/run', { key });
      expect([refused.status, refused.json.code]).toEqual([409, 'idempotency_key_in_flight']);

      await apps[first].resume();
      const { status, text } = await running;
      expect(status).toBe(201);
      expect(await apps[second].post('/run', { key })).toMatchObject({ text, replayed: true });
      expect(await apps[second].state()).toEqual(before);
    });
  });
}
