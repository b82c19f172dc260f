import { UseGuards } from '@nestjs/common';
import { consumer, failNextCommit, failsOn13 } from '../../support/scripted.consumer.js';
import { sleep, until } from '../../support/waiting.js';
import { quorum } from './queue.js';

const BAD = { data: { amount: 13 } };
const UNLUCKY = { reason: 'Unlucky', ...BAD };

export function retryTests(queue) {
  test.each([
    ['a limit of 0 and an exchange', { ...quorum(0), hasExchange: true }, undefined, 1],
    ['a limit of 1', quorum(1), undefined, 2],
    ['a limit of 2', quorum(2), undefined, 3],
    ['a limit of 2 and an exchange', { ...quorum(2), hasExchange: true }, undefined, 3],
    ['maxAttempts above the limit', { ...quorum(1), hasExchange: true }, 3, 3],
    ['maxAttempts and no limit', quorum(), 2, 2],
    ['maxAttempts on a classic queue', {}, 3, 3],
  ])(
    'with %s, it reaches the hook, and the next one runs',
    async (_, settings, maxAttempts, runs) => {
      await queue.redeclare(settings);
      const billing = consumer({ handler: failsOn13 });
      const t = await queue.consume([billing], { options: { maxAttempts } });
      await queue.publish('bad', BAD);
      await until(() => queue.answers.includes('drop bad'));
      expect([billing.runs, t.deadLetters]).toEqual([runs, [UNLUCKY]]);
      if (settings.hasExchange !== false)
        expect((await queue.nextDeadLetter()).messageId).toBe('bad');

      await queue.publish('good');
      await until(() => queue.answers.includes('ack good'));
      expect([await t.charges(), await t.records()]).toEqual([1, 1]);
    },
  );

  test('a quorum queue that names no limit has one from RabbitMQ 4 on', async () => {
    await queue.redeclare(quorum());
    await queue.publish('bad', BAD);
    await queue.spendDeliveries(19);
    const billing = consumer({ handler: failsOn13 });
    // The app is not even told that it is a quorum queue.
    const t = await queue.consume([billing], { server: { noAssert: true, queueOptions: {} } });
    await until(() => t.deadLetters.length > 0 || billing.runs === 3);
    expect([billing.runs, t.deadLetters]).toEqual(queue.version >= 4 ? [2, [UNLUCKY]] : [3, []]);
  });

  test('a limit that the app cannot see does not lose it, and the pauses grow', async () => {
    await queue.redeclare(quorum(1));
    const times = [];
    const handler = ({ save }) =>
      times.push(Date.now()) < 4 ? Promise.reject(new Error()) : save();
    const server = { noAssert: true, queueOptions: {} };
    const t = await queue.consume([consumer({ handler })], { server });
    await queue.publish('m1');
    expect(await queue.answered(2)).toEqual(['requeue m1', 'ack m1']);
    expect([await t.charges(), t.deadLetters]).toEqual([1, []]);
    for (const [index, least] of [390, 790, 1590].entries()) {
      expect(times[index + 1] - times[index]).toBeGreaterThan(least);
    }
  });

  test('one that has crashed its consumers goes to the hook before the next crash', async () => {
    await queue.redeclare(quorum(2));
    await queue.publish('bad', BAD);
    await queue.spendDeliveries(2);
    const billing = consumer();
    const t = await queue.consume([billing]);
    expect(await queue.answered(1)).toEqual(['drop bad']);
    expect([billing.runs, t.deadLetters]).toMatchObject([0, [BAD]]);
  });

  const options = { maxAttempts: 2 };
  const breaks = () => Promise.reject(new Error('Broken'));
  const requeues = ({ context }) => context.getChannelRef().nack(context.getMessage());
  test.each([
    ['a guard that breaks', [{ options, decorators: [UseGuards({ canActivate: breaks })] }]],
    ['a requeue by hand', [{ options, handler: requeues }]],
    ['a timeout', [{ options: { ...options, timeoutMs: 50 }, handler: () => sleep(200) }]],
  ])('%s uses up attempts too', async (_, configs) => {
    const t = await queue.consume(configs.map((config) => consumer(config)));
    await queue.publish('bad', BAD);
    expect(await queue.answered(2)).toEqual(['requeue bad', 'drop bad']);
    expect(t.deadLetters).toMatchObject([BAD]);
  });

  test('so does an undecorated handler', async () => {
    const plain = consumer({ name: 'Plain', options: null, handler: breaks });
    const t = await queue.consume([consumer({ options }), plain]);
    await queue.publish('bad', BAD);
    expect(await queue.answered(1)).toEqual(['drop bad']);
    expect([plain.runs, t.deadLetters]).toMatchObject([2, [BAD]]);
  });

  test('so does a commit that a deferred trigger refuses', async () => {
    const t = await queue.consume([consumer({ options: { maxAttempts: 1 } })]);
    await failNextCommit(t);
    await queue.publish('m1');
    expect(await queue.answered(1)).toEqual(['drop m1']);
  });

  test('each attempt sees what a redelivery would bring', async () => {
    await queue.redeclare(quorum(5));
    const seen = [];
    const handler = ({ context, data, run }) => {
      const { fields, properties } = context.getMessage();
      seen.push([data.amount++, fields.redelivered, properties.headers['x-delivery-count'] ?? 0]);
      if (run < 3) throw new Error('Not yet');
    };
    const t = await queue.consume([consumer({ handler })]);
    await queue.publish('m1');
    await queue.answered(2);
    expect(seen).toEqual([
      [1, false, 0],
      [1, true, 1],
      [1, true, 2],
    ]);
    await queue.publish('m1');
    await queue.answered(3);
    expect(t.types().at(-1)).toBe('replayed');
  });
}
