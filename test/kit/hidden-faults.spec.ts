// Routes that one key at a time would pass, and that the library cannot see are wrong.
import { AsyncResource } from 'node:async_hooks';
import { HttpException } from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { sleep } from '../support/waiting.js';
import { check, problemsOf } from './checking.js';

const t = useApp();
const skip = ['retries', 'concurrent duplicates', 'lost answer', 'changed body', 'second client'];
afterEach(closeApps);

/** As Redlock does: a waiter asks again after a pause, so nothing links it to the last holder. */
function pollingLock() {
  let isHeld = false;
  return async (work) => {
    while (isHeld) await sleep(5);
    isHeld = true;
    return work().finally(() => (isHeld = false));
  };
}

/** As Bottleneck does: a timer starts the jobs, in the context of the request that set it. */
function timerLimiter(pauseMs = 100) {
  const jobs = [];
  async function drain() {
    while (jobs.length > 0)
      await jobs[0]()
        .then(() => sleep(1))
        .then(() => jobs.shift());
  }
  return (job) =>
    new Promise((resolve, reject) => {
      const answer = (settle) => (value) => void setTimeout(settle, 0, value);
      if (jobs.push(() => job().then(answer(resolve), answer(reject))) === 1)
        setTimeout(drain, pauseMs);
    });
}

describe('racing keys', () => {
  const request = { path: '/run', headers: { 'x-client': 'alice' }, body: { spend: true } };
  const spent = () => t.count('charges WHERE amount = 100');
  const options = {
    skip: [...skip, 'different keys'],
    race: {
      request,
      invariant: async ({ successes }) => successes <= 1 && (await spent()) === successes,
    },
  };
  const spendOnce = (lock) => (context) => {
    const { charges, body } = context;
    if (!body.spend) return charges.save({});
    return lock(async () => {
      if (await charges.countBy({ amount: 100 })) throw new HttpException('Spent', 402);
      return charges.save({ amount: 100 });
    }, context);
  };

  test('a lock that is handed over by timer is caught', async () => {
    t.script.handler = spendOnce(pollingLock());
    expect(await problemsOf(check(t, { ...options, commitDelayMs: 10_000 }))).toEqual({
      'racing keys': expect.stringContaining('4 succeeded, and the invariant no longer holds'),
    });
  });

  test('a lock that lasts until the commit passes', async () => {
    t.script.handler = spendOnce((work, { charges }) =>
      charges.query('SELECT pg_advisory_xact_lock(1)').then(work),
    );
    expect((await check(t, { ...options, commitDelayMs: 50 })).passed).toContain('racing keys');
    expect(await spent()).toBe(1);
  });
});

describe('different keys', () => {
  const options = { skip: [...skip, 'failure before commit'] };

  test.each([
    ['lose a write', 300, /should change it by 4.*AsyncResource/],
    ['fail', 0, /AsyncResource/],
  ])(
    "a limiter whose jobs run in another's transaction, and so %s, is caught",
    async (_, ms, words) => {
      const limit = timerLimiter();
      t.script.handler = ({ charges }) => limit(() => charges.save({})).then(() => sleep(ms));
      expect(await problemsOf(check(t, options))).toEqual({
        'different keys': expect.stringMatching(words),
      });
    },
  );

  test('the same limiter passes with the fix that the message names', async () => {
    const limit = timerLimiter();
    t.script.handler = ({ charges }) => limit(AsyncResource.bind(() => charges.save({})));
    expect((await check(t, options)).passed).toEqual(['different keys']);
  });

  test('an undecorated route whose job is not bound is caught by "alongside"', async () => {
    const limit = timerLimiter(400);
    t.script.handler = async ({ charges, request }) => {
      const job = () => charges.save({});
      if (!request) return limit(job);
      await limit(AsyncResource.bind(job)).then(() => sleep(300));
    };
    expect(await problemsOf(check(t, { ...options, alongside: { path: '/plain' } }))).toEqual({
      'different keys': expect.stringContaining('AsyncResource'),
    });
  });

  test('requests that take turns on one row pass', async () => {
    const [{ id }] = await t.sql('INSERT INTO charges DEFAULT VALUES RETURNING id');
    t.script.handler = ({ charges }) => charges.increment({ id }, 'amount', -5);
    const countEffects = async () => (await t.sql('SELECT amount FROM charges'))[0].amount;
    const report = await check(t, { ...options, countEffects, commitDelayMs: 20 });
    expect(report.passed).toEqual(['different keys']);
  });
});

describe('interrupted steps', () => {
  /** Saves an order, calls a processor that knows a call by its key, and saves the result. */
  function checkout(app, { keyOf = (key) => key, between = () => {}, recover } = {}) {
    const calls = new Set();
    app.script.handler = async ({ idempotency, charges }) => {
      const order = await idempotency.step('order', () => charges.save({}));
      between(calls);
      const charge = ({ key }) => void calls.add(keyOf(key, order));
      await idempotency.step('charge', charge, recover && { recover: () => recover(calls, order) });
      await charges.update(order.id, { amount: 5 });
      return order;
    };
    return { countEffects: async () => calls.size + (await app.charges()) };
  }

  test('a right route passes', async () => {
    const { skipped } = await check(t, checkout(t));
    expect(Object.keys(skipped)).toEqual(['abandoned steps', 'racing keys']);
  });

  test('on MemoryStore the check can fail, but not pass', async () => {
    const app = await oneApp({ store: () => new MemoryStore() });
    expect(await check(app, { ...checkout(app), skip })).toMatchObject({
      passed: ['unknown outcome'],
      skipped: { 'interrupted steps': 'This store rolls nothing back.' },
    });
    const between = (calls) => calls.add({});
    const problems = await problemsOf(check(app, { ...checkout(app, { between }), skip }));
    expect(problems).toHaveProperty(['interrupted steps']);
  });

  test("a call that ignores its step's key is caught, unless it can recover", async () => {
    const keyOf = (_, { id }) => ({ id });
    expect(await problemsOf(check(t, { ...checkout(t, { keyOf }), skip }))).toEqual({
      'interrupted steps': expect.stringMatching(/before the commit of step "charge".*recover/),
    });
    const recover = (calls, { id }) =>
      void ([...calls].some((call) => call.id === id) || calls.add({ id }));
    const report = await check(t, { ...checkout(t, { keyOf, recover }), skip });
    expect(report.passed).toContain('interrupted steps');
  });

  test('a call between two steps is caught', async () => {
    const between = (calls) => calls.add({});
    const problems = await problemsOf(check(t, { ...checkout(t, { between }), skip }));
    expect(problems['interrupted steps']).toContain('changed the count by 4');
  });
});
