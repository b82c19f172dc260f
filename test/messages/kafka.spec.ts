import { Catch, UseFilters, UseGuards } from '@nestjs/common';
import { KafkaContext, KafkaRetriableException, ServerKafka } from '@nestjs/microservices';
import { EMPTY } from 'rxjs';
import { logs } from '../support/app.js';
import {
  closeConsumers,
  consumer,
  failNextCommit,
  failsOnce,
  startConsumers,
} from '../support/scripted.consumer.js';
import { until } from '../support/waiting.js';

afterEach(closeConsumers);

/**
 * Nest's own Kafka server and context, with no broker: a stand-in for kafkajs hands it messages.
 * kafkajs moves past a message if `deliver` resolves, and delivers it again if it rejects.
 */
async function startKafka(consumers, { run, ...config } = {}) {
  const [commits, replies] = [[], []];
  let eachMessage;
  const idle = { events: {}, on() {}, connect() {}, disconnect() {}, subscribe() {} };
  const strategy = new ServerKafka({ run });
  strategy.createClient = () => ({
    consumer: () => ({
      ...idle,
      run: (options) => void (eachMessage = options.eachMessage),
      commitOffsets: async (offsets) => void commits.push(...offsets),
    }),
    producer: () => ({ ...idle, send: async ({ messages }) => void replies.push(...messages) }),
  });
  const t = await startConsumers({ strategy }, consumers, config);
  const deliver = (id, { data = { amount: 1 }, offset = '7', topic = 'charge', headers } = {}) =>
    eachMessage({
      topic,
      partition: 3,
      message: {
        offset,
        value: Buffer.from(JSON.stringify(data)),
        headers: { ...(id && { 'idempotency-key': Buffer.from(id) }), ...headers },
      },
    }).then(
      () => 'moves on',
      () => 'again',
    );
  return { ...t, deliver, commits, replies };
}

const byHand = { run: { autoCommit: false } };
const offsets = (t) => t.commits.map(({ offset }) => offset);

test('m1, m1, m2 take effect once each, keyed on the header', async () => {
  const billing = consumer({
    handler: ({ context, save }) => context instanceof KafkaContext && save(),
  });
  const t = await startKafka([billing]);
  for (const id of ['m1', 'm1', 'm2']) expect(await t.deliver(id)).toBe('moves on');
  expect(t.types()).toEqual(['executed', 'replayed', 'executed']);
  expect(await t.charges()).toBe(2);
  expect(t.commits).toEqual([]);
});

test('a key function makes one key of aggregate and sequence number', async () => {
  const key = (context) => {
    const { aggregate, sequence } = context.switchToRpc().getData();
    return [aggregate, sequence];
  };
  const t = await startKafka([consumer({ options: { key } })]);
  for (const text of ['1 23', '12 3', '1 23']) {
    const [aggregate, sequence] = text.split(' ');
    await t.deliver(null, { data: { aggregate, sequence } });
  }
  expect(t.types()).toEqual(['executed', 'executed', 'replayed']);

  expect(await t.deliver(null, { data: null })).toBe('moves on');
  expect(t.deadLetters).toHaveLength(1);
});

test('a failure is rolled back and delivered again, even if a filter swallows it', async () => {
  @Catch()
  class Swallow {
    catch = () => EMPTY;
  }
  const billing = consumer({ handler: failsOnce, decorators: [UseFilters(new Swallow())] });
  const t = await startKafka([billing]);
  expect(await t.deliver('m1')).toBe('again');
  expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  expect(await t.deliver('m1')).toBe('moves on');
  expect(await t.charges()).toBe(1);
});

test('an offset committed by hand waits for the commit; a duplicate moves it too', async () => {
  const handler = async ({ context, save }) => {
    await save();
    await context.getConsumer().commitOffsets([{ topic: 'charge', partition: 3, offset: '8' }]);
  };
  const t = await startKafka([consumer({ handler })], byHand);
  await failNextCommit(t);
  expect(await t.deliver('m1')).toBe('again');
  expect(t.commits).toEqual([]);

  await t.deliver('m1');
  await t.deliver('m1', { offset: '9007199254740994' });
  expect(t.commits[0]).toEqual({ topic: 'charge', partition: 3, offset: '8' });
  expect(offsets(t)).toEqual(['8', '9007199254740995']);
  expect(await t.charges()).toBe(1);
});

test('with two consumers, the offset waits for both', async () => {
  const [billing, audit] = [consumer(), consumer({ name: 'Audit', handler: failsOnce })];
  const t = await startKafka([billing, audit], byHand);
  expect([await t.deliver('m1'), offsets(t)]).toEqual(['again', []]);
  expect([await t.deliver('m1'), offsets(t)]).toEqual(['moves on', ['8']]);
  expect([billing.runs, audit.runs, await t.charges()]).toEqual([1, 2, 2]);
});

describe.each([
  ['@EventPattern()', {}],
  ['@MessagePattern()', { replies: true }],
  ['a regular expression', { pattern: /^char/ }],
])('a poison message for %s', (_, config) => {
  test('goes to the hook, and the partition moves on', async () => {
    const t = await startKafka([consumer(config)], byHand);
    const twice = { 'idempotency-key': [Buffer.from('a'), Buffer.from('b')] };
    const fates = [
      await t.deliver('m1', { offset: '1' }),
      await t.deliver(null, { offset: '2' }),
      await t.deliver('m1', { offset: '3', data: { amount: 2 } }),
      await t.deliver(null, { offset: '4', headers: twice }),
      await t.deliver('m2', { offset: '5' }),
    ];
    expect(new Set(fates)).toEqual(new Set(['moves on']));
    expect(t.deadLetters).toEqual([
      { reason: 'idempotency_key_missing', data: { amount: 1 } },
      { reason: 'idempotency_key_reused', data: { amount: 2 } },
      { reason: 'idempotency_key_invalid', data: { amount: 1 } },
    ]);
    expect(offsets(t)).toEqual(['2', '3', '4', '5', '6']);
    expect(await t.charges()).toBe(2);
    expect(logs.join('\n')).toContain('"key":"m1","position":"partition 3, offset 3"');
  });
});

test('a poison message stays while the hook fails', async () => {
  let calls = 0;
  const onDeadLetter = async () => {
    if (++calls === 1) throw new Error('The parking topic is down');
  };
  const t = await startKafka([consumer({ options: { onDeadLetter } })], byHand);
  expect([await t.deliver(null), offsets(t)]).toEqual(['again', []]);
  expect([await t.deliver(null), offsets(t)]).toEqual(['moves on', ['8']]);
});

test('a message that a guard refuses does not block its partition', async () => {
  const t = await startKafka([consumer({ decorators: [UseGuards({ canActivate: () => false })] })]);
  expect(await t.deliver('m1')).toBe('moves on');
  expect(t.deadLetters).toEqual([{ reason: 'A guard refused the message.', data: { amount: 1 } }]);
});

test('without a hook, the server does not start', async () => {
  await expect(startKafka([consumer()], { options: { onDeadLetter: undefined } })).rejects.toThrow(
    /cannot protect Billing.handle: Kafka .* Set "onDeadLetter"/,
  );
});

describe('a request', () => {
  const headers = { kafka_correlationId: Buffer.from('c'), kafka_replyTopic: Buffer.from('out') };

  test('is told of a failure, and a duplicate gets the stored reply', async () => {
    const t = await startKafka([consumer({ replies: true, handler: failsOnce })]);
    for (let sent = 1; sent <= 3; sent++) {
      expect(await t.deliver('m1', { headers })).toBe('moves on');
      await until(() => t.replies.length === sent);
    }
    const [failed, first, duplicate] = t.replies;
    expect(String(failed.headers['kafka_nest-err'])).toContain('Internal server error');
    expect(JSON.parse(first.value)).toMatchObject({ amount: 1 });
    expect(duplicate.value).toBe(first.value);
    expect(await t.charges()).toBe(1);
  });

  test('that throws KafkaRetriableException is delivered again', async () => {
    const handler = () => Promise.reject(new KafkaRetriableException('Later'));
    const t = await startKafka([consumer({ replies: true, handler })], byHand);
    expect([await t.deliver('m1', { headers }), t.commits, t.replies]).toEqual(['again', [], []]);
  });
});
