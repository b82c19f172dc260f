import { closeApps, oneApp } from '../support/suite.js';

const fail = (error) => Promise.reject(error);

afterEach(closeApps);

test('an operation under a retired encryption key is listed without results, and hides no other', async () => {
  const keys = (byte) => ({
    encryption: { keys: [Buffer.alloc(32, byte).toString('base64')] },
  });
  const old = await oneApp({ options: keys(1) });
  const t = await oneApp({ options: keys(2), database: old.database });
  for (const [app, key] of [
    [old, 'a'],
    [t, 'b'],
  ]) {
    app.script.handler = ({ idempotency }) => idempotency.step('one', () => 1).then(fail);
    await app.post('/run', { key });
  }
  const [sealed, open] = await t.idempotency.unfinished();
  expect(sealed).toMatchObject({
    key: 'a',
    unreadable: expect.stringContaining('encryption.keys'),
  });
  const [{ result, ...step }] = (await old.idempotency.unfinished())[0].steps;
  expect([result, sealed.steps]).toEqual([1, [step]]);
  expect([open.steps[0].result, open.unreadable]).toEqual([1, undefined]);
});
