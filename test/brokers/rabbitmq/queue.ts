import { randomUUID } from 'node:crypto';
import { ServerRMQ } from '@nestjs/microservices';
import { startConsumers } from '../../support/scripted.consumer.js';
import { until } from '../../support/waiting.js';

/** Without and with a requeue. From RabbitMQ 4.3 on, only "requeue" counts as a delivery. */
const VERBS = { ack: ['ack'], nack: ['drop', 'return'], reject: ['reject', 'requeue'] };

/** A new queue with a dead-letter queue behind it, consumed one message at a time. */
export async function createQueue(url, connection, { hasExchange = true, ...settings } = {}) {
  const [queue, dead] = [randomUUID(), randomUUID()];
  const exchange = hasExchange && { deadLetterExchange: '', deadLetterRoutingKey: dead };
  const queueOptions = { ...exchange, arguments: settings };
  const options = { urls: [url], queue, queueOptions, noAck: false, prefetchCount: 1 };
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue(queue, queueOptions);
  await channel.assertQueue(dead);

  /** Everything that the app's channels have told the broker, as in "ack m1". */
  const answers = [];
  function recordingServer(overrides) {
    const server = new ServerRMQ({ ...options, ...overrides });
    const setupChannel = server.setupChannel.bind(server);
    server.setupChannel = (real, callback) => {
      for (const method of ['ack', 'nack', 'reject']) {
        const send = real[method].bind(real);
        real[method] = (message, ...flags) => {
          send(message, ...flags);
          const verb = VERBS[method][Number(!!flags.at(-1))];
          answers.push(`${verb} ${message.properties.messageId}`);
        };
      }
      return setupChannel(real, callback);
    };
    return server;
  }

  return {
    options,
    channel,
    answers,
    version: parseInt(connection.connection.serverProperties.version),
    /** Puts a queue with other settings in place of this one. */
    async redeclare(others) {
      Object.assign(this, await createQueue(url, connection, others));
    },
    /** Takes the first message and returns it, as a consumer that crashes would. */
    async spendDeliveries(count) {
      for (let spent = 0; spent < count; spent++) {
        const doomed = await connection.createChannel();
        await until(() => doomed.get(queue));
        await doomed.close();
      }
    },
    answered: (count) => until(() => answers.length >= count && [...answers]),
    consume: (consumers, { server, ...config } = {}) =>
      startConsumers({ strategy: recordingServer(server) }, consumers, config),
    publish(messageId, { data = { amount: 1 }, pattern = 'charge', ...properties } = {}) {
      const content = Buffer.from(JSON.stringify({ pattern, data }));
      channel.sendToQueue(queue, content, { messageId, ...properties });
      return channel.waitForConfirms();
    },
    /** Messages that are waiting. Unacknowledged ones count once their consumer has gone. */
    waiting: async () => (await channel.checkQueue(queue)).messageCount,
    nextDeadLetter: async () => (await until(() => channel.get(dead, { noAck: true }))).properties,
  };
}

/** The settings of a quorum queue that has no dead-letter exchange. */
export const quorum = (limit) => ({
  hasExchange: false,
  'x-queue-type': 'quorum',
  ...(limit !== undefined && { 'x-delivery-limit': limit }),
});
