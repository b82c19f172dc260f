import { ClientTCP, Transport } from '@nestjs/microservices';
import { Invoice } from '../../docs/snippets/consumers.js';
import { OrdersController, Outbox, Payment, relay } from '../../docs/snippets/outbox.js';
import { freePort } from '../../libs/local-postgres/src/index.js';
import { closeConsumers, startConsumers } from '../support/scripted.consumer.js';
import { until } from '../support/waiting.js';

afterEach(closeConsumers);

test('the outbox recipe: a retried request and a relay that sends twice make one invoice', async () => {
  const options = { host: '127.0.0.1', port: await freePort() };
  const t = await startConsumers({ transport: Transport.TCP, options }, [], {
    controllers: [OrdersController],
    typeorm: { entities: [Payment, Outbox, Invoice] },
  });
  const request = { key: 'k', body: { orderId: 'o1', amount: 5 } };
  for (let i = 0; i < 2; i++) await t.post('/payments', request);
  expect([await t.count('payment'), await t.count('outbox')]).toEqual([1, 1]);

  const client = new ClientTCP(options);
  await t.sql(
    'CREATE TABLE pin (id uuid REFERENCES outbox); INSERT INTO pin SELECT id FROM outbox',
  );
  await expect(relay(t.dataSource, client)).rejects.toThrow('foreign key');
  await t.sql('DROP TABLE pin');
  await relay(t.dataSource, client);

  await until(() => t.outcomes.filter(({ source }) => source === 'message').length === 2);
  client.close();
  expect([await t.count('invoice'), await t.count('outbox')]).toEqual([1, 0]);
});
