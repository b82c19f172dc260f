import { AckPolicy, jetstream, jetstreamManager } from '@nats-io/jetstream';
import { connect, headers } from '@nats-io/transport-node';
import { ClientNats, NatsRecordBuilder, Transport } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { consumeFromJetStream } from '../../docs/snippets/jobs.js';
import { Charge } from '../support/charge.entity.js';
import { closeConsumers, consumer, startConsumers } from '../support/scripted.consumer.js';
import { closeApps, oneApp } from '../support/suite.js';
import { until } from '../support/waiting.js';
import { startNats } from './servers.js';

let nats, client;
beforeAll(async () => {
  nats = await startNats();
  client = new ClientNats({ servers: nats.servers });
});
afterEach(() => Promise.all([closeConsumers(), closeApps()]));
afterAll(async () => {
  await client?.close();
  await nats?.stop();
});

async function listen(...consumers) {
  const options = { servers: nats.servers };
  const t = await startConsumers({ transport: Transport.NATS, options }, consumers);
  // NATS drops what is published before it knows of the subscriptions.
  await t.app.getMicroservices()[0].unwrap().flush();
  return t;
}

function message(id, data = { amount: 1 }, header = 'Nats-Msg-Id') {
  const sent = headers();
  if (id) sent.set(header, id);
  return new NatsRecordBuilder(data).setHeaders(sent).build();
}

test.each(['Nats-Msg-Id', 'idempotency-key'])(
  'm1, m1, m2 by %s take effect once for each of two consumers',
  async (header) => {
    const both = [
      consumer({ pattern: 'orders.*' }),
      consumer({ name: 'Audit', pattern: 'orders.>' }),
    ];
    const t = await listen(...both);
    for (const id of ['m1', 'm1', 'm2']) client.emit('orders.paid', message(id, {}, header));
    await until(() => t.outcomes.length === 6);
    expect([both[0].runs, both[1].runs, await t.charges()]).toEqual([2, 2, 4]);
  },
);

test('"key" can name another header', async () => {
  const t = await listen(consumer({ replies: true, options: { key: 'Event-Id' } }));
  const ask = () => lastValueFrom(client.send('charge', message('m1', {}, 'Event-Id')));
  expect(await ask()).toEqual(await ask());
  expect(await t.charges()).toBe(1);
});

test('a duplicate request gets the stored reply, also from within a record', async () => {
  const handler = async ({ save }) => message('reply', await save());
  await listen(consumer({ replies: true, handler }));
  const ask = () => lastValueFrom(client.send('charge', message('m1')));
  const charge = { id: 1, amount: 1, reference: null };
  expect([await ask(), await ask()]).toEqual([charge, charge]);
});

test('no id, or an id with another payload: reported, and the next one runs', async () => {
  const t = await listen(consumer());
  const messages = [message('m1'), message(null), message('m1', { amount: 2 }), message('m2')];
  for (const [index, one] of messages.entries()) {
    client.emit('charge', one);
    await until(() => t.outcomes.length > index);
  }
  expect(t.deadLetters).toEqual([
    { reason: 'idempotency_key_missing', data: { amount: 1 } },
    { reason: 'idempotency_key_reused', data: { amount: 2 } },
  ]);
  expect(await t.charges()).toBe(2);
});

test('the JetStream recipe: a lost acknowledgement, a failure and a message with no id', async () => {
  const t = await oneApp();
  const connection = await connect({ servers: nats.servers });
  const manager = await jetstreamManager(connection);
  await manager.streams.add({ name: 'paid', subjects: ['paid'] });
  await manager.consumers.add('paid', {
    durable_name: 'invoicing',
    ack_policy: AckPolicy.Explicit,
    ack_wait: 1e9,
    max_ack_pending: 1,
  });
  const stream = jetstream(connection);
  for (const msgID of ['m1', undefined, 'm2']) await stream.publish('paid', '{}', { msgID });
  const pull = await stream.consumers.get('paid', 'invoicing');

  let runs = 0;
  const work = async () => {
    await t.dataSource.manager.save(Charge, {});
    if (++runs === 1) throw new Error('The first run fails');
  };
  await until(async () => {
    const delivery = await pull.next({ expires: 1_000 });
    if (delivery?.seq === 1 && runs < 2) delivery.ack = () => {};
    if (delivery) await consumeFromJetStream(t.idempotency, delivery, work);
    const { num_pending, num_ack_pending } = await pull.info();
    return num_pending + num_ack_pending === 0;
  });
  await connection.close();

  const types = new Set(t.outcomes.map(({ type }) => type));
  expect(types).toEqual(new Set(['failed', 'executed', 'replayed', 'refused']));
  expect(await t.charges()).toBe(2);
});
