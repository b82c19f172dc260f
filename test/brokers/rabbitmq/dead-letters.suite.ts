import { randomUUID } from 'node:crypto';
import { BadRequestException, HttpException, UseGuards, UsePipes } from '@nestjs/common';
import { logs } from '../../support/app.js';
import { consumer } from '../../support/scripted.consumer.js';
import { until } from '../../support/waiting.js';
import { FILTERS } from '../faults.js';

const BAD = { data: { amount: 13 } };
const isBad = (data) => data.amount === 13;
const reject = (context) => context.getChannelRef().nack(context.getMessage(), false, false);

function guardAgainstBad(refuse) {
  const canActivate = (host) => !isBad(host.switchToRpc().getData()) || refuse(host.switchToRpc());
  return { decorators: [UseGuards({ canActivate })] };
}

export function deadLetterTests(queue) {
  test('no id, or an id with another payload: dead-lettered, and the next one runs', async () => {
    const t = await queue.consume([consumer()], { options: { onDeadLetter: undefined } });
    await queue.publish('m1');
    await queue.publish(undefined);
    await queue.publish('m1', { data: { amount: 'a secret' } });
    await queue.publish('m2');

    expect(await queue.answered(4)).toEqual(['ack m1', 'drop undefined', 'drop m1', 'ack m2']);
    expect((await queue.nextDeadLetter()).messageId).toBeUndefined();
    expect((await queue.nextDeadLetter()).messageId).toBe('m1');
    expect(await t.charges()).toBe(2);
    expect(logs.join('\n')).toContain(
      'can never process the message {"pattern":"charge","key":"m1"}',
    );
    expect(logs.join('\n')).not.toContain('a secret');
  });

  const rejectBad = (data) => (isBad(data) ? Promise.reject(new BadRequestException()) : data);
  test.each([
    ['a guard that says no', guardAgainstBad(() => false)],
    ['a guard that rejects it by hand', guardAgainstBad((rpc) => reject(rpc.getContext()))],
    ['a pipe', { decorators: [UsePipes({ transform: rejectBad })] }],
    [
      'the handler, by hand',
      { handler: ({ context, data, save }) => save().then(() => isBad(data) && reject(context)) },
    ],
    [
      'a filter, by hand',
      {
        handler: ({ data, save }) => save().then(() => rejectBad(data)),
        decorators: [FILTERS.rejects],
      },
    ],
  ])('refused by %s: no effect, dead-lettered once, and the next one runs', async (_, config) => {
    const t = await queue.consume([consumer(config)]);
    await queue.publish('bad', BAD);
    await queue.publish('good');
    expect(await queue.answered(2)).toEqual(['drop bad', 'ack good']);
    expect((await queue.nextDeadLetter()).messageId).toBe('bad');
    expect(t.deadLetters).toMatchObject([BAD]);
    expect([await t.charges(), await t.records()]).toEqual([1, 1]);
  });

  test('while its exchange is gone, a dead letter stays in the queue', async () => {
    const { channel, options } = queue;
    const [exchange, dead] = [randomUUID(), options.queueOptions.deadLetterRoutingKey];
    await channel.assertExchange(exchange, 'fanout');
    const server = { queue: randomUUID(), queueOptions: { deadLetterExchange: exchange } };
    await queue.consume([consumer()], { server, options: { onDeadLetter: undefined } });
    await channel.deleteExchange(exchange);
    channel.sendToQueue(server.queue, Buffer.from('{"pattern":"charge"}'), { type: 'no id' });
    await until(() => queue.answers.length > 0 || logs.join().includes(exchange));
    expect(queue.answers).toEqual([]);

    await channel.assertExchange(exchange, 'fanout');
    await channel.bindQueue(dead, exchange, '');
    expect((await queue.nextDeadLetter()).type).toBe('no id');
  });

  test('a key function whose fetch() fails gets the message again', async () => {
    let calls = 0;
    const failure = new TypeError('fetch failed', { cause: new Error('ECONNREFUSED') });
    const key = () => (++calls === 1 ? Promise.reject(failure) : 'm1');
    await queue.consume([consumer({ options: { key } })]);
    await queue.publish('m1');
    expect(await queue.answered(2)).toEqual(['requeue m1', 'ack m1']);
  });

  test('an operation that was undone is a dead letter at once, and so is its duplicate', async () => {
    let undos = 0;
    const handler = async ({ idempotency, save }) => {
      await idempotency.step('order', save, { undo: () => void undos++ });
      throw new HttpException('Declined', 402);
    };
    const t = await queue.consume([consumer({ handler })]);
    for (const id of ['m1', 'm1']) await queue.publish(id);
    expect(await queue.answered(2)).toEqual(['drop m1', 'drop m1']);
    expect([undos, t.deadLetters.length]).toEqual([1, 2]);
  });

  test('a message stays in the queue until the hook has taken it', async () => {
    let calls = 0;
    const onDeadLetter = () => ++calls > 1 || Promise.reject(new Error('Not now'));
    await queue.consume([consumer({ options: { onDeadLetter } })]);
    await queue.publish(undefined);
    expect([await queue.answered(1), calls]).toEqual([['drop undefined'], 2]);
  });

  test('an id that has lost bytes in decoding is refused, not taken for another', async () => {
    const t = await queue.consume([consumer()]);
    await queue.publish('m\uFFFD');
    for (const last of [0xfe, 0xff, 0xfe]) {
      await queue.publish(undefined, { headers: { 'idempotency-key': Buffer.from([0x6d, last]) } });
    }
    await queue.answered(4);
    expect(t.deadLetters).toMatchObject([{ reason: 'idempotency_key_invalid' }]);
    expect(t.types().slice(1)).toEqual(['executed', 'executed', 'replayed']);
  });
}
