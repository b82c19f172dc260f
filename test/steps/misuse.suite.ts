import { HttpException } from '@nestjs/common';
import { logs } from '../support/app.js';
import { sleep } from '../support/waiting.js';
import { leaveUnfinished, refusal, stepsNamed } from './checkout.js';

/** Runs a handler that must be refused before `work`, and gives the error that it saw. */
export async function errorOf(t, handler) {
  let error,
    hasRun = false;
  const work = () => void (hasRun = true);
  t.script.handler = async (context) => {
    const step = (...args) => context.idempotency.step(...args);
    try {
      await handler({ ...context, step, work });
    } catch (thrown) {
      throw (error = thrown);
    }
  };
  expect([(await t.post('/run')).status, hasRun]).toEqual([500, false]);
  return error.message;
}

export function misuse(t) {
  const pause = () => sleep(10);
  const fail = () => Promise.reject(new Error('Declined'));

  test.each([
    ['inside a step', ({ step, work }) => step('a', () => step('b', work)), /never nested/],
    [
      'beside another',
      ({ step, work }) => Promise.all([step('a', pause), step('b', work)]),
      /one after another/,
    ],
    [
      'with a name used twice',
      ({ step, work }) => step('a', pause).then(() => step('a', work)),
      /"a".*(twice|name)/,
    ],
    [
      'after one that threw',
      ({ step, work }) => step('a', fail).catch(() => step('b', work)),
      /value/,
    ],
    [
      'in a nested run()',
      ({ step, work, idempotency }) =>
        idempotency.run({ clientId: 'c', key: 'k' }, () => step('a', work)),
      /run\(\)/,
    ],
    ['without a name', ({ step, work }) => step('', work), /name/],
    ['with a NUL in its name', ({ step, work }) => step('a\0', work), /name/],
    ['with half a character in its name', ({ step, work }) => step('\ud800', work), /name/],
    ['without work', ({ step }) => step('a'), /function/],
    [
      'with a misspelt option',
      ({ step, work }) => step('a', work, { recovery: work }),
      /unknown option "recovery"/,
    ],
    [
      'with a recover that is no function',
      ({ step, work }) => step('a', work, { recover: true }),
      /"recover"/,
    ],
  ])('a step %s is refused before its work', async (_, handler, words) => {
    expect(await errorOf(t, handler)).toMatch(words);
  });

  test('a step outside any request is refused', async () => {
    await expect(t.idempotency.step('a', pause)).rejects.toThrow(/@Idempotent\(\) or run\(\)/);
  });

  test('a handler that ends while its step runs is not a success', async () => {
    t.script.handler = ({ idempotency }) =>
      void idempotency.step('a', () => sleep(50)).catch(() => {});
    expect((await t.post('/run', { key: t.key })).status).toBeGreaterThanOrEqual(500);
    t.script.handler = stepsNamed(['a']);
    expect(await t.post('/run', { key: t.key })).toMatchObject({ status: 201, replayed: false });
  });

  test('no step begins after its request has failed', async () => {
    let [late, hasRun] = [undefined, false];
    t.script.handler = ({ idempotency }) => {
      late = idempotency
        .step('a', () => sleep(30))
        .then(() => idempotency.step('b', () => (hasRun = true)))
        .catch((error) => error);
      throw new Error('The handler gives up');
    };
    await t.post('/run');
    expect([await late, hasRun]).toEqual([expect.any(Error), false]);
  });

  test('a result that cannot be stored fails its step', async () => {
    t.script.handler = ({ idempotency }) => idempotency.step('a', () => /a/);
    expect((await t.post('/run')).status).toBe(500);
    expect(logs.join()).toMatch(/step \W+a\W.*RegExp/);
    expect((await t.unfinished())[0].steps[0].finishedAt).toBeUndefined();
  });

  describe('after a deploy', () => {
    const CHANGED = [500, 'idempotency_steps_changed'];

    test.each([
      ['renamed', ['a', 'c']],
      ['reordered', ['b', 'a']],
      ['put in front', ['new', 'a', 'b']],
      ['put between', ['a', 'new', 'b']],
      ['removed', ['a']],
      ['gone', []],
    ])('steps that are %s run nothing and store nothing', async (_, names) => {
      const [{ key }, ran] = [await leaveUnfinished(t), []];
      const before = await t.unfinished();
      t.script.handler = stepsNamed(names, { ran });
      expect(refusal(await t.post('/run', { key }))).toEqual(CHANGED);
      expect(await t.unfinished()).toEqual(before);
      t.script.handler = stepsNamed(['a', 'b', 'added'], { ran });
      expect([(await t.post('/run', { key })).status, ran]).toEqual([201, ['added']]);
    });

    test.each([
      ['a 4xx before the steps', () => Promise.reject(new HttpException('Sold out', 409))],
      ['a refusal that is caught', (context) => stepsNamed(['c'])(context).catch(() => 'fine')],
      [
        'a refusal that is caught after the last step',
        (context) =>
          stepsNamed(['a', 'c'])(context)
            .catch(() => stepsNamed(['b'])(context))
            .catch(() => 'fine'),
      ],
    ])('%s does not end the operation', async (_, handler) => {
      const address = await leaveUnfinished(t);
      t.script.handler = handler;
      expect(refusal(await t.post('/run', address))).toEqual(CHANGED);
      expect(await t.idempotency.find(address)).toMatchObject({ state: 'unfinished' });
    });
  });
}
