import { connect } from 'amqplib';
import { closeConsumers } from '../support/scripted.consumer.js';
import { createQueue } from './rabbitmq/queue.js';
import { acknowledgementTests } from './rabbitmq/acknowledgement.suite.js';
import { deadLetterTests } from './rabbitmq/dead-letters.suite.js';
import { guardTests } from './rabbitmq/guards.suite.js';
import { lifecycleTests } from './rabbitmq/lifecycle.suite.js';
import { outageTests } from './rabbitmq/outages.suite.js';
import { retryTests } from './rabbitmq/retries.suite.js';
import { startRabbitMq } from './servers.js';

// One file, because the server takes long to start.

let rabbit, connection;
const queue = {};

beforeAll(async () => {
  rabbit = await startRabbitMq();
  connection = await connect(rabbit.url);
}, 90_000);
beforeEach(async () => void Object.assign(queue, await createQueue(rabbit.url, connection)));
afterEach(closeConsumers);
afterAll(async () => {
  await connection?.close();
  await rabbit?.stop();
});

describe('acknowledgement', () => acknowledgementTests(queue));
describe('dead letters', () => deadLetterTests(queue));
describe('guards', () => guardTests(queue));
describe('a message that keeps failing', () => retryTests(queue));
describe('messages that wait', () => outageTests(queue));
describe('start-up, crashes and shutdown', () => lifecycleTests(queue));
