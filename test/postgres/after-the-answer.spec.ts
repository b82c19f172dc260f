import { setImmediate as nextTurn } from 'node:timers/promises';
import { UseInterceptors } from '@nestjs/common';
import { retry, Subject, takeUntil, throwIfEmpty } from 'rxjs';
import { PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';

/** What the commit may have to wait for, once the handler has answered. */
const DELAYS = {
  nothing: () => {},
  'a statement': ({ dataSource }) => dataSource.query('SELECT pg_sleep(0.1)'),
  'an inner transaction': ({ dataSource }) => dataSource.transaction(() => sleep(100)),
};

const MOMENTS = {
  'at once': () => {},
  'a few promises later': async () => await await await 0,
  'a turn later': () => nextTurn(),
  'a moment later': () => sleep(20),
};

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

  test('is refused if an interceptor had given that try up', async () => {
    const [own, second] = [await retrying(), gate()];
    own.script.handler = async ({ charges, response, run }) => {
      const { id } = await charges.save({});
      if (run === 2) return second.pass();
      own.giveUp();
      await second.reached;
      response.status(201).send({ id });
    };
    const { status } = await own.post('/res');
    second.open();
    expect([status, await own.charges(), await own.records()]).toEqual([503, 0, 0]);
  });
});
