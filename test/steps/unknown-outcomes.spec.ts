import { fork } from 'node:child_process';
import { once } from 'node:events';
import {
  BadRequestException,
  HttpException,
  UseFilters,
  UseInterceptors,
  UsePipes,
} from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import pLimit from 'p-limit';
import Stripe from 'stripe';
import { logs } from '../support/app.js';
import { newKey, send } from '../support/http-client.js';
import { startStripeMock } from '../support/stripe-mock.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';
import { leaveUnfinished, refusal, stepsNamed, stripeCheckout } from './checkout.js';

const UNFINISHED = [503, 'idempotency_step_unfinished'];
const MISUSE = [500, 'idempotency_misuse'];

const foreign = (statusCode) => Object.assign(new Error('Refused'), { statusCode });
const own = (status) => new HttpException('Refused', status);
const fail = (error) => Promise.reject(error);

/** Answers with any error's `statusCode`, as Nest 10 and 11 do. */
const likeNest11 = {
  catch(error, host) {
    const status = error.getStatus?.() ?? error.statusCode ?? 500;
    host
      .switchToHttp()
      .getResponse()
      .status(status)
      .json(error.getResponse?.() ?? {});
  },
};

describe.each([
  ['Postgres', undefined],
  ['MemoryStore', () => new MemoryStore()],
])('on %s', (_, store) => {
  const asked = [];
  const turnsAway = { pipe: false, interceptor: false };
  const t = useApp({
    store,
    route: { storeIf: ({ status }) => void asked.push(status) },
    decorators: [
      UseFilters(likeNest11),
      UsePipes({
        transform: (body) => (turnsAway.pipe ? fail(new BadRequestException()) : body),
      }),
      UseInterceptors({
        intercept: (_, next) => (turnsAway.interceptor ? fail(own(429)) : next.handle()),
      }),
    ],
  });
  let address;
  beforeEach(() => {
    address = { clientId: 'alice', key: newKey() };
    asked.length = 0;
  });
  const state = async () => (await t.idempotency.find(address))?.state;
  const inStep = (work, options?) => {
    t.script.handler = ({ idempotency }) => idempotency.step('charge', work, options);
  };

  test.each([
    ['final', 'a 402 of an SDK', 'first', foreign(402)],
    ['final', 'a 402', 'second', own(402)],
    ['final', "the app's 422", 'first', own(422)],
    ['not final', "the app's 422", 'second', own(422)],
    ['not final', "the app's 409", 'first', own(409)],
    ['not final', 'a 409 of an SDK', 'first', foreign(409)],
    ['not final', 'a 400 of an SDK', 'first', foreign(400)],
  ])('%s: %s from a step that read its key, on the %s try', async (verdict, _, which, error) => {
    inStep(({ key }) => fail(new Error(key)));
    if (which === 'second') await t.post('/run', address);
    asked.length = 0;
    inStep(({ key }) => key && fail(error));
    const answer = await t.post('/run', address);
    if (verdict === 'final') {
      expect([answer.status, await state()]).toEqual([
        error.statusCode ?? error.status,
        'finished',
      ]);
    } else {
      expect([refusal(answer), await state(), asked]).toEqual([UNFINISHED, 'unfinished', []]);
      expect(answer.headers['retry-after']).toBe('1');
    }
  });

  test('a step that has recover may have called, and one that takes no key has not', async () => {
    inStep(() => fail(own(409)), { recover: () => {} });
    expect(refusal(await t.post('/run', address))).toEqual(UNFINISHED);
    inStep(() => fail(own(409)));
    expect([(await t.post('/run', address)).status, await state()]).toEqual([409, 'finished']);
  });

  test('a second try that fails before it reads the key does not hide the first', async () => {
    inStep((step) => fail(t.script.runs === 1 ? new Error(step.key) : own(404)));
    await t.post('/run', address);
    expect(refusal(await t.post('/run', address))).toEqual(UNFINISHED);
  });

  test('a 409 that the handler catches and returns is not final', async () => {
    t.script.handler = ({ idempotency, response }) =>
      idempotency
        .step('charge', ({ key }) => key && fail(foreign(409)))
        .catch(({ statusCode }) => void response.status(statusCode));
    expect(refusal(await t.post('/passthrough', address))).toEqual(UNFINISHED);
    expect(await state()).toBe('unfinished');
  });

  test('run() rejects with the 503 too', async () => {
    const work = () => t.idempotency.step('charge', ({ key }) => key && fail(foreign(409)));
    await expect(t.idempotency.run(address, work)).rejects.toMatchObject({
      code: UNFINISHED[1],
      cause: { statusCode: 409 },
    });
  });

  test.each([
    [503, undefined, foreign(409)],
    [402, 'finished', foreign(402)],
    [409, 'finished', own(409)],
  ])('after deriveKey(), the answer is %i and the key %s', async (status, expected, error) => {
    t.script.handler = ({ idempotency }) => idempotency.deriveKey('charge') && fail(error);
    expect([(await t.post('/run', address)).status, await state()]).toEqual([status, expected]);
  });

  test("a handler that catches a step's own error keeps its answer, and the log has the key", async () => {
    t.script.handler = ({ idempotency }) =>
      idempotency.step('email', ({ key }) => fail(new Error(key))).catch(({ message }) => message);
    const { status, text } = await t.post('/run', address);
    expect([status, await state()]).toEqual([201, 'finished']);
    expect(logs).toEqual([expect.stringMatching(`"email" is unknown.*${text}`)]);
  });

  describe('a refusal that is caught fails the request', () => {
    const payees = ['a', 'b', 'c'];
    const ignore = () => {};
    test.each([
      ['allSettled()', (step) => Promise.allSettled(payees.map((name) => step(name, () => 1)))],
      [
        'a loop that catches each',
        async (step) => {
          for (const name of payees) await step(name, () => fail(own(402))).catch(ignore);
        },
      ],
      ['a bad option', (step) => step('a', ignore, { recovery: ignore }).catch(ignore)],
      ['a 4xx in its place', (step) => step('', ignore).catch(() => fail(own(400)))],
      [
        'a result that cannot be stored',
        (step) => step('a', () => ({ toJSON: () => JSON.parse('') })).catch(ignore),
      ],
      [
        'a nested run()',
        (step) =>
          t.idempotency
            .run({ consumer: 'c', key: newKey() }, () => step('a', ignore))
            .catch(ignore),
      ],
    ])('%s', async (_, handler) => {
      t.script.handler = ({ idempotency }) => handler((...args) => idempotency.step(...args));
      expect(refusal(await t.post('/run', address))).toEqual(MISUSE);
      expect(await state()).not.toBe('finished');
    });
  });

  test.each([
    ['thrown', (error) => fail(error)],
    ['caught', () => 'fine'],
    ['turned into a 400', () => fail(own(400))],
  ])('a second deriveKey() of one name is never stored when it is %s', async (_, onError) => {
    t.script.handler = async ({ idempotency, charges }) => {
      await charges.save({});
      const derive = async (name) => idempotency.deriveKey(name);
      await derive('charge').then(() => derive('email'));
      return derive('charge').catch(onError);
    };
    expect(refusal(await t.post('/run', address))).toEqual(MISUSE);
    expect(logs.join()).toMatch(/deriveKey\(.*charge.* twice. Call it once/);
    expect(await state()).not.toBe('finished');
    if (!store) expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  });

  test('a shared queue never gives one client the derived key of another', async () => {
    // It starts each task in the async context of the one before.
    const [waiting, given] = [[], {}];
    const next = () => waiting[0]?.().finally(() => (waiting.shift(), next()));
    const enqueue = (task) =>
      new Promise(
        (resolve, reject) => waiting.push(() => task().then(resolve, reject)) === 1 && next(),
      );
    for (const queue of [enqueue, pLimit(1)]) {
      const [key, runs] = [newKey(), t.script.runs];
      t.script.handler = ({ body, idempotency }) =>
        queue(async () => {
          await until(() => t.script.runs >= runs + 2);
          given[key + body.client] = idempotency.deriveKey('charge');
        });
      const pay = (client) => t.post('/run', { key, client, body: { client } });
      const answers = await Promise.all(['alice', 'bob'].map(pay));
      expect(given[`${key}alice`]).not.toBe(given[`${key}bob`]);
      if (queue === enqueue) expect(answers.map(({ text }) => text).join()).toContain(MISUSE[1]);
      if (!store)
        for (const client of ['alice', 'bob']) expect((await pay(client)).status).toBe(201);
    }
    if (!store) expect(new Set(Object.values(given)).size).toBe(4);
  });

  test.each(['pipe', 'interceptor'])(
    'a %s cannot turn away an operation that has begun',
    async (by) => {
      await leaveUnfinished(t, ['a'], address.key);
      turnsAway[by] = true;
      const answers = [await t.post('/run', address), await t.post('/run')];
      turnsAway[by] = false;
      expect(refusal(answers[0])).toEqual([500, 'idempotency_steps_changed']);
      expect(answers[1].status).toBe(by === 'pipe' ? 400 : 429);
      t.script.handler = stepsNamed(['a']);
      expect((await t.post('/run', address)).status).toBe(201);
    },
  );
});

describe('with apps of their own', () => {
  afterEach(closeApps);

  test("Stripe's 409 after a kill -9 during a slow charge does not end the operation", async () => {
    const [t, mock, slow] = [await oneApp(), await startStripeMock(), gate()];
    const argument = JSON.stringify({ database: t.database, stripe: mock.config });
    const child = fork('build/test/steps/app.process.js', [argument], { execArgv: [] });
    try {
      const [url] = await once(child, 'message');
      const request = { key: 'k', body: { amount: 5 }, headers: { host: 'api.test' } };
      mock.during = slow.pass;
      const lost = send(`${url}/run`, request).catch(() => {});
      await slow.reached;
      child.kill('SIGKILL');
      await lost;

      t.script.handler = stripeCheckout(new Stripe('sk_test_mock', mock.config));
      expect([refusal(await t.post('/run', request)), mock.conflicts]).toEqual([UNFINISHED, 1]);
      expect(await t.idempotency.unfinished()).toMatchObject([{ key: 'k', steps: [{}, {}] }]);
      slow.open();
      await until(() => mock.charges.length);
      const { status, json } = await t.post('/run', request);
      expect([status, mock.charges]).toEqual([201, [{ id: json.reference, amount: 5 }]]);
      expect(await t.sql('SELECT reference FROM charges')).toEqual([{ reference: json.reference }]);

      for (const [amount, expected] of [
        [402, 402],
        [0, 400],
      ]) {
        const first = await t.post('/run', { key: `${amount}`, body: { amount } });
        const retry = await t.post('/run', { key: `${amount}`, body: { amount } });
        expect([first.status, retry.status, retry.replayed]).toEqual([expected, expected, true]);
      }
    } finally {
      child.kill('SIGKILL');
      await mock.stop();
    }
  });

  test("the manual's checkout keeps what a webhook has set during the charge", async () => {
    const [t, mock] = [await oneApp(), await startStripeMock()];
    mock.during = () => t.post('/plain');
    const checkout = stripeCheckout(new Stripe('sk_test_mock', mock.config));
    t.script.handler = (context) =>
      context.request ? checkout(context) : context.charges.update({ amount: 5 }, { amount: 4 });
    const { json } = await t.post('/run', { body: { amount: 5 } }).finally(mock.stop);
    expect(json).toMatchObject({ amount: 4, reference: mock.charges[0].id });
    expect(await t.sql('SELECT amount, reference FROM charges')).toEqual([
      { amount: 4, reference: json.reference },
    ]);
  });
});
