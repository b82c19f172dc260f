import { randomUUID } from 'node:crypto';
import { Transport } from '@nestjs/microservices';
import { ServerProcess } from '../../../libs/local-postgres/src/index.js';
import { consumer, preparedDatabase, unreliableDatabase } from '../../support/scripted.consumer.js';
import { gate, until } from '../../support/waiting.js';

export function lifecycleTests(queue) {
  test.each([
    [{ noAck: true }, 'Set noAck: false'],
    [{ queueOptions: {} }, 'Set queueOptions.deadLetterExchange, or "onDeadLetter"'],
    [{ queueOptions: { arguments: { 'x-delivery-limit': 0 } } }, 'an x-delivery-limit above 0'],
  ])('a server with %j does not start, and takes no message', async (server, advice) => {
    await queue.publish('m1');
    const options = { onDeadLetter: undefined };
    await expect(queue.consume([consumer()], { server, options })).rejects.toThrow(advice);
    expect(await queue.waiting()).toBe(1);
  });

  test.each([
    [{ deadLetterExchange: 'dead-letters' }, 'exchange "dead-letters"'],
    [{ arguments: { 'x-dead-letter-exchange': 'dead-letters' } }, 'exchange "dead-letters"'],
    [{ deadLetterExchange: '', deadLetterRoutingKey: 'dead' }, 'queue "dead"'],
  ])('nor does one with %j, which nobody has declared', async (queueOptions, missing) => {
    await queue.publish('m1');
    const server = { queueOptions, noAssert: true };
    await expect(queue.consume([consumer()], { server })).rejects.toThrow(
      `${missing} does not exist. Declare it`,
    );
    expect(await queue.waiting()).toBe(1);
  });

  test("the server's own exchange can take the dead letters, since Nest declares it", async () => {
    const [exchange, name] = [randomUUID(), randomUUID()];
    const queueOptions = { deadLetterExchange: exchange };
    const server = { queue: name, exchange, routingKey: 'charge', queueOptions };
    await queue.consume([consumer()], { server });
    expect((await queue.channel.checkQueue(name)).consumerCount).toBe(1);
  });

  test.each([
    ['before the commit', 'executed'],
    ['between commit and acknowledgement', 'replayed'],
  ])('killed %s: one effect, and nothing lost', async (dies, redelivery) => {
    const database = await preparedDatabase();
    await queue.publish('m1');
    const microservice = { transport: Transport.RMQ, options: queue.options };
    const doomed = new ServerProcess('node', [
      'build/test/brokers/rabbitmq/doomed-consumer.js',
      JSON.stringify({ databaseUrl: database.url, microservice, dies }),
    ]);
    expect(await doomed.exited).toBeNull();

    const t = await queue.consume([consumer()], { database });
    expect(await queue.answered(1)).toEqual(['ack m1']);
    expect([t.types(), await t.charges()]).toEqual([[redelivery], 1]);
  });

  test('the answer to COMMIT is lost: the message is tried again, as a duplicate', async () => {
    const { database, proxy } = await unreliableDatabase();
    const t = await queue.consume([consumer()], { database });
    void proxy.cutAtCommit('after', 'consumer:Billing');
    await queue.publish('m1');
    expect(await queue.answered(1)).toEqual(['ack m1']);
    expect([t.types(), await t.charges()]).toEqual([['failed', 'replayed'], 1]);
  });

  test('shutdown finishes and acknowledges the running message, and returns the rest', async () => {
    const held = gate();
    const billing = consumer({ handler: ({ save }) => held.pass().then(save) });
    const plain = consumer({ name: 'Plain', options: null, handler: () => {} });
    const t = await queue.consume([billing, plain], { server: { prefetchCount: 5 } });
    await queue.publish('running');
    await held.reached;

    const closing = t.app.close();
    const isStopping = (error) => error.message.includes('shutting down');
    let probes = 0;
    const probe = () => t.idempotency.run({ clientId: 'probe', key: ++probes }, () => {});
    await until(() => probe().then(() => false, isStopping));
    for (const id of ['m2', 'm3']) await queue.publish(id);
    await until(async () => (await queue.waiting()) === 0);
    held.open();
    await closing;

    expect(await queue.answered(1)).toEqual(['ack running']);
    await until(async () => (await queue.waiting()) === 2);
    expect([billing.runs, plain.runs, await t.charges()]).toEqual([1, 1, 1]);
  });

  test('the channel closes under a running message: it commits, and returns as a duplicate', async () => {
    const held = gate();
    const first = await queue.consume([consumer({ handler: (it) => held.pass().then(it.save) })]);
    await queue.publish('m1');
    await held.reached;
    await first.app.getMicroservices()[0].getTransportServer().close();
    held.open();
    await until(() => first.outcomes.length === 1);

    const second = await queue.consume([consumer()], { database: first.database });
    expect(await queue.answered(1)).toEqual(['ack m1']);
    expect([second.types(), await second.charges()]).toEqual([['replayed'], 1]);
  });
}
