import { randomUUID } from 'node:crypto';
import { ServerKafka } from '@nestjs/microservices';
import { Partitioners } from 'kafkajs';
import { Activity } from '../../libs/idempotency/src/core/async.js';
import { closeConsumers, consumer, startConsumers } from '../support/scripted.consumer.js';
import { until } from '../support/waiting.js';
import { startKafkaCluster } from './servers.js';

// The tests run side by side, because the cluster takes three seconds to form each group.
export const sideBySide = (title, body) => test.concurrent(title, endingTogether(body));
sideBySide.each = (cases) => (title, body) =>
  test.concurrent.each(cases)(title, endingTogether(body));

/** Once any test has ended, Jest refuses `import()` until the next one starts. */
const running = new Activity();
function endingTogether(body) {
  return (...args) => {
    running.begin();
    return body(...args).finally(() => {
      const allEnded = running.idle();
      running.end();
      return allEnded;
    });
  };
}

const producing = { createPartitioner: Partitioners.DefaultPartitioner };
export const polling = { maxWaitTimeInMs: 50, heartbeatInterval: 200, sessionTimeout: 4000 };
export let cluster;
let producer, admin;

beforeAll(async () => {
  cluster = await startKafkaCluster();
  [producer, admin] = [cluster.kafka.producer(producing), cluster.kafka.admin()];
  await Promise.all([producer.connect(), admin.connect()]);
});
afterAll(async () => {
  await closeConsumers();
  await Promise.all([producer?.disconnect(), admin?.disconnect()]);
  await cluster?.stop();
});

export function newTopic() {
  const topic = `charge-${randomUUID()}`;

  /** Starts a consumer for each of `configs`, in a group named after the test's topic. */
  async function consume(configs, { run, ...config } = {}) {
    const consumers = configs.map((one) => consumer({ pattern: topic, ...one }));
    const strategy = new ServerKafka({
      client: cluster.client,
      consumer: { groupId: topic, ...polling },
      producer: producing,
      subscribe: { fromBeginning: true },
      postfixId: '',
      run,
    });
    const t = await startConsumers({ strategy }, consumers, config);
    return { ...t, strategy, runs: () => consumers.map(({ runs }) => runs) };
  }

  function send(id, { data = { amount: 1 }, headers, key } = {}) {
    headers = { ...(id && { 'idempotency-key': id }), ...headers };
    const messages = [{ partition: 3, key, value: data && JSON.stringify(data), headers }];
    return producer.send({ topic, messages });
  }

  /** How many messages the group has moved past, as the cluster has it. */
  async function offset() {
    const [{ partitions }] = await admin.fetchOffsets({ groupId: topic, topics: [topic] });
    return Math.max(0, Number(partitions.find(({ partition }) => partition === 3).offset));
  }
  const movedPast = (count) => until(async () => (await offset()) === count);
  return { topic, consume, send, offset, movedPast };
}
