import { AsyncResource } from 'node:async_hooks';
import { once } from 'node:events';
import { PassThrough, Readable } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { HttpException, UseFilters, UseInterceptors } from '@nestjs/common';
import { catchError, from, map, mergeWith, retry, Subject, takeUntil, throwIfEmpty } from 'rxjs';
import { logs, PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

/** What the commit may have to wait for, once the handler has answered. */
const DELAYS = {
  nothing: () => {},
  'a statement': ({ dataSource }) => dataSource.query('SELECT pg_sleep(0.1)'),
  'an inner transaction': ({ dataSource }) => dataSource.transaction(() => sleep(100)),
};

async function afterPromises(count) {
  for (let i = 0; i < count; i++) await 0;
}

const MOMENTS = {
  'at once': () => {},
  'a few promises later': () => afterPromises(3),
  'a turn later': () => nextTurn(),
  'a moment later': () => sleep(20),
};

/** Calls a function in no request's async context, as an old library's callback is. */
const withoutContext = AsyncResource.bind((call) => call());

const later = (call) => sleep(10).then(() => withoutContext(call));

async function payAndAnswer(tools, delay) {
  const { id } = await tools.charges.save({});
  void DELAYS[delay](tools);
  await sleep(10);
  tools.response.status(201).send({ id });
}

async function expectOneCharge(t) {
  const key = newKey();
  const [first, again] = [await t.post('/res', { key }), await t.post('/res', { key })];
  expect([first.status, again.text, again.replayed]).toEqual([201, first.text, true]);
  expect(await t.sql('SELECT id FROM charges')).toEqual([first.json]);
}

async function expectRefusal(t) {
  const { status } = await t.post('/res');
  expect([status, await t.charges(), await t.records()]).toEqual([503, 0, 0]);
}

describe.each(PLATFORMS)('an @Res() handler that has answered, on %s', (platform) => {
  const t = useApp({ platform });
  afterEach(closeApps);

  /** An app whose interceptor tries again after an error, and after `giveUp()`. */
  async function retrying() {
    const stop = new Subject();
    const intercept = (_, next) => next.handle().pipe(takeUntil(stop), throwIfEmpty(), retry(1));
    const own = await oneApp({ platform, decorators: [UseInterceptors({ intercept })] });
    return { ...own, giveUp: () => stop.next(0) };
  }

  describe.each(Object.keys(DELAYS))('while the commit waits for %s', (delay) => {
    test.each(Object.keys(MOMENTS))('keeps its work if it throws %s', async (moment) => {
      let callbacks = 0;
      t.script.handler = async (tools) => {
        tools.idempotency.afterCommit(() => callbacks++);
        await payAndAnswer(tools, delay);
        await MOMENTS[moment]();
        throw new Error('too late to matter');
      };
      await expectOneCharge(t);
      await until(() => callbacks === 1);
    });

    test.each(['throws', 'is given up'])('is not tried again if it %s', async (how) => {
      const own = await retrying();
      own.script.handler = async (tools) => {
        await tools.idempotency.step('first', () => 1);
        await payAndAnswer(tools, delay);
        if (how === 'throws') throw new Error('too late to matter');
        own.giveUp();
      };
      await expectOneCharge(own);
      expect(own.script.runs).toBe(1);
    });
  });

  test('loses its writes if that answer is a 500', async () => {
    t.script.handler = async ({ charges, response }) => {
      await charges.save({});
      response.status(500).send('broken');
      throw new Error('broken');
    };
    expect([(await t.post('/res')).text, await t.charges()]).toEqual(['broken', 0]);
  });

  test('inside run() keeps that record with its writes', async () => {
    t.script.handler = async (tools) => {
      const address = { consumer: 'orders', key: 'order-1' };
      const { replayed } = await tools.idempotency.run(address, () =>
        payAndAnswer(tools, 'nothing'),
      );
      if (replayed) tools.response.status(200).send('seen');
    };
    await expectOneCharge(t);
    expect([(await t.post('/res')).text, await t.charges()]).toEqual(['seen', 1]);
  });

  test('inside a run() that waits for the answer to leave is told why it fails', async () => {
    t.script.handler = (tools) =>
      tools.idempotency.run({ consumer: 'orders', key: 1 }, async () => {
        await payAndAnswer(tools, 'nothing');
        await once(tools.response.raw ?? tools.response, 'finish');
      });
    expect([(await t.post('/res')).status, await t.charges(), await t.records()]).toEqual([
      500, 0, 0,
    ]);
    expect(logs.join()).toContain('Send it after run()');
  });

  test.each([
    ['outsideTransaction()', (send, { idempotency }) => idempotency.outsideTransaction(send)],
    ['a bound callback', (send) => void later(AsyncResource.bind(send))],
  ])('in its second try, from %s, is not taken for the first', async (_, call) => {
    const own = await retrying();
    own.script.handler = async (tools) => {
      const { id } = await tools.charges.save({});
      if (tools.run === 1) throw new Error('undone');
      await call(() => void tools.response.status(201).send({ id }), tools);
    };
    await expectOneCharge(own);
  });

  test.each([1, 2])(
    'from a callback of try %i without its context is refused once the second has returned',
    async (sender) => {
      const own = await retrying();
      let send;
      own.script.handler = async ({ charges, response, run }) => {
        const { id } = await charges.save({});
        if (run === sender) send = () => void response.status(201).send({ id });
        if (run === 1) throw new Error('undone');
        void later(send);
      };
      await expectRefusal(own);
      expect(logs.join()).toContain('AsyncResource.bind()');
    },
  );

  describe.each([
    ['transaction()', ({ dataSource }, work) => dataSource.transaction(work)],
    ['run()', ({ idempotency }, work) => idempotency.run({ consumer: 'orders', key: 1 }, work)],
  ])('inside a %s that then throws', (_, around) => {
    test('is refused if the commit was still waiting', async () => {
      t.script.handler = (tools) =>
        around(tools, async () => {
          await payAndAnswer(tools, 'a statement');
          throw new Error('undone');
        });
      await expectRefusal(t);
    });

    test('sends no success without its writes, at whichever promise it throws', async () => {
      for (let promises = 0; promises < 12; promises++) {
        await t.reset();
        t.script.handler = (tools) =>
          around(tools, async () => {
            await payAndAnswer(tools, 'nothing');
            if (promises > 0) await afterPromises(promises - 1);
            throw new Error('undone');
          });
        const { status } = await t.post('/res');
        expect([status, await t.charges()]).toEqual(status === 201 ? [201, 1] : [503, 0]);
      }
    });
  });

  test('sends no success without its writes, at whichever promise after its throw it answers', async () => {
    for (let promises = 0; promises < 16; promises++) {
      await t.reset();
      t.script.handler = async ({ charges, response }) => {
        await charges.save({});
        void afterPromises(promises).then(() => void response.send('paid'));
        throw new Error('undone');
      };
      const { status } = await t.post('/res');
      expect(await t.charges()).toBe(status < 400 ? 1 : 0);
    }
  });

  test('is answered for by an interceptor, once it has thrown', async () => {
    const intercept = (context, next) => {
      const response = context.getArgByIndex(1);
      return next.handle().pipe(catchError(async () => void response.status(202).send('queued')));
    };
    const own = await oneApp({ platform, decorators: [UseInterceptors({ intercept })] });
    own.script.handler = ({ charges }) => charges.save({}).then(() => Promise.reject(new Error()));
    expect([(await own.post('/res')).text, await own.charges()]).toEqual(['queued', 0]);
  });

  test.each(['still runs', 'has returned'])(
    'while a slow filter handles the error of an interceptor is refused, if it %s',
    async (state) => {
      const [failure, filtered] = [gate(), gate()];
      const fail = map(() => {
        throw new HttpException('late', 400);
      });
      const intercept = (_, next) => next.handle().pipe(mergeWith(from(failure.pass()).pipe(fail)));
      const filter = {
        async catch(error, host) {
          await filtered.pass();
          host.getArgByIndex(1).status(error.getStatus()).send('failed');
        },
      };
      const decorators = [UseInterceptors({ intercept }), UseFilters(filter)];
      const own = await oneApp({ platform, decorators });
      own.script.handler = async ({ charges, response }) => {
        const { id } = await charges.save({});
        void sleep(10).then(failure.open);
        const sent = filtered.reached.then(() => void response.status(201).send({ id }));
        void sent.then(() => sleep(10)).then(filtered.open);
        if (state === 'still runs') await sent;
      };
      await expectRefusal(own);
    },
  );

  describe.each([
    ['bytes', (raw, id) => raw.write(`${id};`)],
    ['a status', (raw) => raw.writeHead(202)],
    ['a stream that has yet to write', (raw) => new PassThrough().pipe(raw)],
  ])('in part, with %s,', (_, begin) => {
    test.each(['throws', 'is given up'])('is not tried again if it %s', async (how) => {
      const own = await retrying();
      own.script.handler = async ({ charges, response, run }) => {
        const raw = response.raw ?? response;
        begin(raw, (await charges.save({})).id);
        if (run === 2) return void raw.end();
        if (how === 'throws') throw new Error('undone');
        own.giveUp();
      };
      await expectRefusal(own);
      expect([own.script.runs, logs.join()]).toEqual([1, expect.stringContaining('had begun')]);
    });
  });

  test('keeps a 402 whose inner transaction it then rolls back', async () => {
    t.script.handler = ({ dataSource, charges, response }) =>
      dataSource.transaction(async () => {
        await charges.save({});
        response.status(402).send('declined');
        throw new Error('undone');
      });
    expect([(await t.post('/res')).status, await t.charges()]).toEqual([402, 0]);
  });

  describe.each([
    ['in its context', (call) => call()],
    ['without its context', withoutContext],
    ['in outsideTransaction()', (call, { idempotency }) => idempotency.outsideTransaction(call)],
  ])('too late, %s,', (_, call) => {
    test('is refused if an interceptor had given that try up', async () => {
      const [own, second] = [await retrying(), gate()];
      own.script.handler = async (tools) => {
        const { charges, response, run } = tools;
        await charges.save({});
        if (run === 2) return second.pass();
        own.giveUp();
        await second.reached;
        await call(() => void response.status(201).send('paid'), tools);
      };
      await expectRefusal(own).finally(second.open);
    });

    test('is refused if that try wrote only after it was given up', async () => {
      const [own, second] = [await retrying(), gate()];
      own.script.handler = async (tools) => {
        if (tools.run === 2) return second.pass();
        own.giveUp();
        await second.reached;
        await tools.charges.save({});
        await call(() => void tools.response.status(201).send('paid'), tools);
      };
      await expectRefusal(own).finally(second.open);
    });

    test.each([
      ['text', () => 'paid'],
      ...(platform === 'fastify' ? [['a stream', () => Readable.from(['paid'])]] : []),
    ])('is refused if it had thrown, and sends %s', async (_, body) => {
      const logged = gate();
      const log = catchError((error) => logged.pass().then(() => Promise.reject(error)));
      const intercept = (_, next) => next.handle().pipe(log);
      const own = await oneApp({ platform, decorators: [UseInterceptors({ intercept })] });
      own.script.handler = async (tools) => {
        await tools.charges.save({});
        const send = () => void tools.response.status(201).send(body());
        void logged.reached.then(() => call(send, tools));
        throw new Error('undone');
      };
      await expectRefusal(own).finally(logged.open);
    });
  });
});
