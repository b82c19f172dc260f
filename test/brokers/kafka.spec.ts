import { UnauthorizedException, UseGuards } from '@nestjs/common';
import { KafkaContext, KafkaRetriableException } from '@nestjs/microservices';
import { logs } from '../support/app.js';
import {
  failNextCommit,
  failsOn13,
  failsOnce,
  unreliableDatabase,
} from '../support/scripted.consumer.js';
import { gate, until } from '../support/waiting.js';
import { databaseOfAnother, FILTERS, STORE_FAULTS } from './faults.js';
import { cluster, newTopic, polling, sideBySide } from './kafka-topic.js';

const byHand = { run: { autoCommit: false } };

sideBySide('m1, m1, m2 take effect once each, keyed on the header', async () => {
  const { consume, send, movedPast } = newTopic();
  const t = await consume([{ handler: (it) => it.context instanceof KafkaContext && it.save() }]);
  for (const id of ['m1', 'm1', 'm2']) await send(id);
  await movedPast(3);
  expect([t.types(), await t.charges()]).toEqual([['executed', 'replayed', 'executed'], 2]);
});

sideBySide('ids that differ in any byte are different keys, however they are read', async () => {
  const { consume, send, movedPast } = newTopic();
  const message = (context) => context.switchToRpc().getContext().getMessage();
  const keys = {
    Header: undefined,
    RecordKey: (context) => message(context).key,
    List: (context) => ['tenant', message(context).headers['idempotency-key']],
  };
  const t = await consume(Object.entries(keys).map(([name, key]) => ({ name, options: { key } })));
  const bytes = ['6dfe', '6dff', '6defbfbd', '00fe', '00ff', '6d00', '6d'];
  const ids = bytes.map((hex) => Buffer.from(hex, 'hex'));
  for (const id of [...ids, ...ids]) await send(id, { key: id });
  await movedPast(14);
  expect([t.runs(), t.deadLetters]).toEqual([[7, 7, 7], []]);
  expect(await t.idempotency.find({ consumer: 'Header.handle', key: 'bytes:6dfe' })).toBeDefined();
});

sideBySide(
  'a key function makes one key of several parts, and is refused if it has lost bytes',
  async () => {
    const { consume, send, movedPast } = newTopic();
    const key = (context) => {
      const { aggregate, sequence } = context.switchToRpc().getData();
      return [aggregate, sequence];
    };
    const t = await consume([{ options: { key } }]);
    for (const text of ['1 23', '12 3', '1 23', '\uFFFD 1']) {
      const [aggregate, sequence] = text.split(' ');
      await send(null, { data: { aggregate, sequence } });
    }
    await send(null, { data: null });
    await movedPast(5);
    expect(t.types().slice(0, 3)).toEqual(['executed', 'executed', 'replayed']);
    expect(t.deadLetters).toMatchObject([{ reason: 'idempotency_key_invalid' }, { data: null }]);
  },
);

sideBySide('a failure is rolled back and tried afresh, even if a filter swallows it', async () => {
  const { consume, send, movedPast } = newTopic();
  const handler = (tools) => (tools.data.amount++, failsOnce(tools));
  const t = await consume([{ handler, decorators: [FILTERS.swallows] }]);
  for (const id of ['m1', 'm1']) await send(id);
  await movedPast(2);
  expect(t.types()).toEqual(['failed', 'executed', 'replayed']);
  expect(await t.sql('SELECT amount FROM charges')).toEqual([{ amount: 2 }]);
});

sideBySide(
  'an offset committed by hand waits for every commit; a duplicate moves it too',
  async () => {
    const { topic, consume, send, offset, movedPast } = newTopic();
    const held = gate();
    const handler = async ({ context, save, run }) => {
      await save();
      await context.getConsumer().commitOffsets([{ topic, partition: 3, offset: '1' }]);
      if (run === 2) await held.pass();
    };
    const t = await consume([{ handler }, { name: 'Audit', handler: () => {} }], byHand);
    await failNextCommit(t);
    for (const id of ['m1', 'm1']) await send(id);
    await held.reached;
    const early = await offset();
    held.open();
    await movedPast(2);
    expect([early, t.runs(), await t.charges()]).toEqual([0, [2, 1], 1]);
  },
);

sideBySide.each([
  ['@EventPattern()', () => ({})],
  ['@MessagePattern()', () => ({ replies: true })],
  ['a regular expression', (topic) => ({ pattern: new RegExp(`^${topic}`) })],
])('poison messages for %s go to the hook, and the partition moves on', async (_, config) => {
  const { topic, consume, send, movedPast } = newTopic();
  await send('m1');
  await send(null);
  await send('m1', { data: { amount: 2 } });
  await send(['a', 'b']);
  await send('m2', { data: { amount: 13 } });
  await send('m3', { data: { amount: 0 } });
  await send('m4');
  const canActivate = (host) => host.switchToRpc().getData().amount > 0;
  const billing = {
    handler: failsOn13,
    decorators: [UseGuards({ canActivate })],
    ...config(topic),
  };
  const t = await consume([{ ...billing, options: { maxAttempts: 2 } }], byHand);
  await movedPast(7);
  expect(t.deadLetters).toEqual([
    { reason: 'idempotency_key_missing', data: { amount: 1 } },
    { reason: 'idempotency_key_reused', data: { amount: 2 } },
    { reason: 'idempotency_key_invalid', data: { amount: 1 } },
    { reason: 'Unlucky', data: { amount: 13 } },
    { reason: 'A guard refused the message.', data: { amount: 0 } },
  ]);
  expect([t.runs(), await t.charges()]).toEqual([[4], 2]);
  expect(logs.join('\n')).toContain('"key":"m1","position":"partition 3, offset 2"');
});

sideBySide.each(['swallows', 'wraps', 'throws'])(
  'behind a filter that %s, a guard refuses by a 401 and breaks by another error',
  async (filter) => {
    const { consume, send, movedPast } = newTopic();
    const errors = [new UnauthorizedException(), new Error('The auth service is down')];
    const canActivate = () => errors.length === 0 || Promise.reject(errors.shift());
    const t = await consume([{ decorators: [UseGuards({ canActivate }), FILTERS[filter]] }]);
    for (const amount of [1, 2]) await send(`m${amount}`, { data: { amount } });
    await movedPast(2);
    expect([t.deadLetters, await t.charges()]).toMatchObject([[{ data: { amount: 1 } }], 1]);
  },
);

sideBySide('a retry leaves out an undecorated handler that has succeeded', async () => {
  const { consume, send, movedPast } = newTopic();
  const t = await consume([{ handler: failsOnce }, { name: 'Mail', options: null, handler() {} }]);
  await send('m1');
  await movedPast(1);
  expect(t.runs()).toEqual([2, 1]);
});

sideBySide.each(STORE_FAULTS.slice(0, 2))('a message waits while %s', async (_, fault, mend) => {
  const { consume, send, movedPast } = newTopic();
  const t = await consume([{ options: { maxAttempts: 1 } }], {
    database: await databaseOfAnother(),
  });
  await t.sql(fault);
  await send('m1');
  await until(() => t.outcomes.length > 1 || t.deadLetters.length > 0);
  await t.sql(mend);
  await movedPast(1);
  expect([t.deadLetters, await t.charges()]).toEqual([[], 1]);
});

sideBySide('a poison message stays while the hook fails', async () => {
  const { consume, send, offset, movedPast } = newTopic();
  const offsets = [];
  const onDeadLetter = async () => {
    if (offsets.push(await offset()) === 1) throw new Error('The parking topic is down');
  };
  await consume([{ options: { onDeadLetter } }]);
  await send(null);
  await movedPast(1);
  expect(offsets).toEqual([0, 0]);
});

sideBySide('without a hook, the server does not start', async () => {
  const { consume } = newTopic();
  await expect(consume([{}], { options: { onDeadLetter: undefined } })).rejects.toThrow(
    /cannot protect Billing.handle: Kafka .* Set "onDeadLetter"/,
  );
});

describe('while Postgres is away', () => {
  async function startWaiting({ consume, send }) {
    const { database, proxy } = await unreliableDatabase();
    const t = await consume([{ options: { maxAttempts: 1 } }], { database });
    const [, kafkaConsumer] = t.strategy.unwrap();
    const joins = [];
    kafkaConsumer.on(kafkaConsumer.events.GROUP_JOIN, (event) => joins.push(event));
    proxy.refuse();
    for (const amount of [1, 2]) await send(`m${amount}`, { data: { amount } });
    await until(() => t.outcomes.length > 0);
    return { ...t, proxy, joins };
  }
  async function expectBothInOrder({ movedPast }, t) {
    await movedPast(2);
    const charges = await t.sql('SELECT amount FROM charges ORDER BY id');
    expect([charges, t.deadLetters]).toEqual([[{ amount: 1 }, { amount: 2 }], []]);
  }

  sideBySide(
    'for longer than the session, the consumer keeps its partition and its attempts',
    async () => {
      const kafka = newTopic();
      const t = await startWaiting(kafka);
      await until(() => t.outcomes.length >= 4);
      t.proxy.accept();
      await expectBothInOrder(kafka, t);
      expect(t.joins).toEqual([]);
    },
  );

  sideBySide('a waiting message does not hold up a rebalance', async () => {
    const kafka = newTopic();
    const t = await startWaiting(kafka);
    const second = kafka.consume([{}], { database: { ...t.database, url: t.database.directUrl } });
    await until(() => t.joins.length > 0);
    t.proxy.accept();
    await second;
    await expectBothInOrder(kafka, t);
  });

  sideBySide.each([
    ['the app', (t) => t.close()],
    ['the server first', (t) => t.strategy.close()],
  ])('closing %s ends the wait, and leaves the offset', async (_, close) => {
    const kafka = newTopic();
    const t = await startWaiting(kafka);
    await close(t);
    expect(await kafka.offset()).toBe(0);
    t.proxy.accept();
    await expectBothInOrder(kafka, await kafka.consume([{}], { database: t.database }));
  });
});

sideBySide(
  'a request is told of a failure unless it is retriable, and a duplicate gets the stored reply',
  async () => {
    const { topic, consume, send } = newTopic();
    const replyTopic = `${topic}.out`;
    const replies = [];
    const listener = cluster.kafka.consumer({ groupId: replyTopic, ...polling });
    await listener.connect();
    await listener.subscribe({ topic: replyTopic, fromBeginning: true });
    const handler = (tools) =>
      tools.run === 2 ? Promise.reject(new KafkaRetriableException('Later')) : failsOnce(tools);
    try {
      const [t] = await Promise.all([
        consume([{ replies: true, handler }]),
        listener.run({ eachMessage: async ({ message }) => void replies.push(message) }),
      ]);
      const headers = { kafka_correlationId: 'c', kafka_replyTopic: replyTopic };
      for (let sent = 1; sent <= 3; sent++) {
        await send('m1', { headers });
        await until(() => replies.length === sent);
      }
      const [failed, first, duplicate] = replies;
      expect(String(failed.headers['kafka_nest-err'])).toContain('Internal server error');
      expect(JSON.parse(first.value)).toMatchObject({ amount: 1 });
      expect(duplicate.value).toEqual(first.value);
      expect([t.runs(), await t.charges()]).toEqual([[3], 1]);
    } finally {
      await listener.disconnect();
    }
  },
);
