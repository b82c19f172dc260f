import { Transport } from '@nestjs/microservices';
import { settleBrokerMessages } from '../../libs/idempotency/src/messaging/brokers/servers.js';

// Before 11.1.4, Nest's ModulesContainer is a plain map with no registry of servers.
const startWith = (transport) => () =>
  settleBrokerMessages(new Map(), undefined, [{ transport, handler: { label: 'Billing.handle' } }]);

test.each([undefined, Transport.RMQ, Transport.KAFKA])(
  'on an older Nest, a handler with the transport %p stops the app',
  (transport) => expect(startWith(transport)).toThrow(/Billing\.handle.*needs Nest 11\.1\.4/),
);

test.each([Transport.TCP, Transport.NATS])('one that names the transport %p starts', (transport) =>
  expect(startWith(transport)).not.toThrow(),
);
