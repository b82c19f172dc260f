import { jest } from '@jest/globals';
import { UseGuards } from '@nestjs/common';
import { queryOnce } from '../../../libs/local-postgres/src/index.js';
import { consumer, failsOn13, unreliableDatabase } from '../../support/scripted.consumer.js';
import { scripted } from '../../support/scripted.controller.js';
import { gate, sleep, until } from '../../support/waiting.js';
import { databaseOfAnother, FILTERS, STORE_FAULTS } from '../faults.js';
import { quorum } from './queue.js';

/** A message that is returned to this queue even once goes to the hook. */
const TIGHT = quorum(1);
const unlimited = { prefetchCount: 0 };
const serverOf = (t) => t.app.getMicroservices()[0].getTransportServer();

/** Makes the quarter of an hour for which a message may be held pass in `ms`. */
function shortenHold(ms) {
  const real = setTimeout;
  jest
    .spyOn(globalThis, 'setTimeout')
    .mockImplementation((run, delay, ...args) =>
      real(run, delay === 900_000 ? ms : delay, ...args),
    );
}

export function outageTests(queue) {
  afterEach(() => jest.restoreAllMocks());
  const publish = (count) =>
    Promise.all(Array.from({ length: count }, (_, index) => queue.publish(`m${index}`)));

  async function consumeDuringOutage(consumers, config) {
    const { database, proxy } = await unreliableDatabase();
    const t = await queue.consume(consumers, { database, ...config });
    proxy.refuse();
    return { ...t, proxy };
  }

  test.each([
    ['a delivery limit', TIGHT, {}],
    ['no delivery limit', quorum(), {}],
    ['a filter that rejects', {}, { decorators: [FILTERS.rejects] }],
  ])(
    'Postgres is away, with %s: no delivery and no attempt is used',
    async (_, settings, config) => {
      await queue.redeclare(settings);
      const t = await consumeDuringOutage([consumer({ ...config, options: { maxAttempts: 1 } })], {
        server: unlimited,
      });
      await publish(3);
      await until(() => t.outcomes.length >= 5);
      t.proxy.accept();
      expect((await queue.answered(3)).sort()).toEqual(['ack m0', 'ack m1', 'ack m2']);
      expect([await t.charges(), t.deadLetters]).toEqual([3, []]);
    },
  );

  async function expectToWaitUntil(mend, t) {
    await publish(2);
    await until(() => t.outcomes.length >= 3 || queue.answers.length > 0);
    await t.sql(mend);
    expect((await queue.answered(2)).sort()).toEqual(['ack m0', 'ack m1']);
    expect([await t.charges(), t.deadLetters]).toEqual([2, []]);
  }
  const once = { server: unlimited, options: { maxAttempts: 1 } };
  const inAStep = ({ idempotency, save }) => idempotency.step('save', save);

  test.each(STORE_FAULTS)('nor is one used while %s', async (title, fault, mend) => {
    const billing = consumer({ handler: title.includes('step') ? inAStep : undefined });
    const t = await queue.consume([billing], { ...once, database: await databaseOfAnother() });
    await t.sql(fault);
    await expectToWaitUntil(mend, t);
  });

  test('nor while the step table has yet to be created', async () => {
    const database = await databaseOfAnother();
    await queryOnce(database.directUrl, 'ALTER TABLE idempotency_steps RENAME TO away');
    const t = await queue.consume([consumer({ handler: inAStep })], { ...once, database });
    await expectToWaitUntil('ALTER TABLE away RENAME TO idempotency_steps', t);
  });

  test('a backlog hardly tries the store while it is away, and then catches up', async () => {
    const t = await consumeDuringOutage([consumer()], { server: unlimited });
    await publish(300);
    await until(() => t.outcomes.length >= 300);
    const [before, since] = [t.outcomes.length, Date.now()];
    await sleep(1500);
    expect(t.outcomes.length - before).toBeLessThanOrEqual((Date.now() - since) / 500 + 1);
    t.proxy.accept();
    await queue.answered(300);
    expect([await t.charges(), t.deadLetters]).toEqual([300, []]);
  });

  test('a backlog past maxInFlight uses no delivery, does not spin, and leaves half to HTTP', async () => {
    await queue.redeclare(TIGHT);
    const held = gate();
    const billing = consumer({ handler: ({ save }) => held.pass().then(save) });
    const { controller } = scripted();
    const config = { server: unlimited, controllers: [controller], options: { maxInFlight: 40 } };
    const t = await queue.consume([billing], config);
    try {
      await publish(200);
      await until(async () => billing.runs >= 20 && (await queue.waiting()) === 0);
      await sleep(200);
      expect([billing.runs, t.outcomes]).toEqual([20, []]);
      const answers = await Promise.all(Array.from({ length: 16 }, () => t.post('/run')));
      expect(answers.map(({ status }) => status)).toEqual(Array(16).fill(201));
    } finally {
      held.open();
    }
    await queue.answered(200);
    expect(queue.answers.filter((answer) => !answer.startsWith('ack'))).toEqual([]);
    expect([billing.runs, await t.charges(), t.deadLetters]).toEqual([200, 216, []]);
  });

  describe.each([
    ['the app', (t) => t.close()],
    ['the server first, as a standalone microservice does', (t) => serverOf(t).close()],
  ])('closing %s', (_, close) => {
    test.each([
      ['a limit of 1', TIGHT, 0],
      ['one delivery left', { ...quorum(2), hasExchange: true }, 2],
      ['no limit', quorum(), 0],
    ])('ends the waits and loses nothing, with %s', async (_, settings, spent) => {
      await queue.redeclare(settings);
      await publish(1);
      await queue.spendDeliveries(spent);
      await queue.publish('m1');
      const server = { ...unlimited, gracefulShutdown: true };
      let isUp = false;
      const canActivate = () => until(() => isUp);
      const first = await consumeDuringOutage(
        [consumer({ decorators: [UseGuards({ canActivate })] })],
        { server },
      );
      isUp = true;
      await until(() => first.outcomes.length >= 2);
      await close(first);
      await until(async () => (await queue.waiting()) === 2);

      first.proxy.accept();
      const second = await queue.consume([consumer()], { database: first.database });
      await until(async () => (await second.charges()) === 2);
      expect([first.deadLetters, second.deadLetters]).toEqual([[], []]);
    });
  });

  test('a message that arrives during shutdown uses no delivery', async () => {
    await queue.redeclare(TIGHT);
    const held = gate();
    const billing = consumer({ handler: ({ save }) => held.pass().then(save) });
    const t = await queue.consume([billing], { server: unlimited });
    await queue.publish('running');
    await held.reached;
    const closing = t.close();
    let probes = 0;
    const probe = () => t.idempotency.run({ clientId: 'probe', key: ++probes }, () => {});
    await until(() =>
      probe().then(
        () => false,
        () => true,
      ),
    );
    await publish(1);
    await queue.answered(1).finally(held.open);
    await closing;

    const second = await queue.consume([consumer()], { database: t.database });
    await queue.answered(3);
    expect([billing.runs, second.types(), second.deadLetters]).toEqual([1, ['executed'], []]);
  });

  test("an outage that outlasts the broker's patience uses no delivery either", async () => {
    await queue.redeclare(TIGHT);
    const t = await consumeDuringOutage([consumer()]);
    shortenHold(100);
    await publish(1);
    await queue.answered(3);
    t.proxy.accept();
    await until(async () => (await t.charges()) === 1);
    expect(t.deadLetters).toEqual([]);
  });

  test('attempts still add up when a failing message has to be given back', async () => {
    const billing = consumer({ handler: failsOn13, options: { maxAttempts: 5 } });
    const t = await queue.consume([billing]);
    shortenHold(100);
    await queue.publish('bad', { data: { amount: 13 } });
    await until(() => t.deadLetters.length > 0);
    expect(billing.runs).toBe(5);
  });

  test('a lost channel ends the wait, and the redelivery takes over', async () => {
    let channel;
    const canActivate = (host) => !!(channel ??= host.switchToRpc().getContext().getChannelRef());
    const first = await consumeDuringOutage([
      consumer({ decorators: [UseGuards({ canActivate })] }),
    ]);
    await publish(1);
    await until(() => first.outcomes.length > 0);
    await channel.close();
    first.proxy.accept();
    const second = await queue.consume([consumer()], { database: first.database });
    expect(await queue.answered(1)).toEqual(['ack m0']);
    await sleep(1200);
    expect([first.outcomes.length, second.types()]).toEqual([1, ['executed']]);
  });
}
