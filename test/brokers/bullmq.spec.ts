import { BullModule, getQueueToken } from '@nestjs/bullmq';
import { Queue, Worker } from 'bullmq';
import { jobKey } from 'nestjs-idempotency-keys';
import { Invoice } from '../../docs/snippets/consumers.js';
import { InvoicesProcessor } from '../../docs/snippets/jobs.js';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { useRedis } from '../support/redis.js';
import { useApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';

const redis = useRedis();
const t = useApp();
const opened = [];
const connection = () => ({ host: '127.0.0.1', port: redis.port });

afterEach(async () => {
  for (const one of opened.splice(0).reverse()) await one.close(true);
  await redis.client.flushall();
});

const save = () => t.dataSource.manager.save(Charge, {});
const runOnce = (job, work = save) => t.idempotency.run(jobKey(job), work);

function work(name, processor, options) {
  const queue = new Queue(name, { connection: connection() });
  const worker = new Worker(name, processor, { connection: connection(), ...options });
  opened.push(
    queue,
    worker.on('error', () => {}),
  );
  return queue;
}

async function completed(queue, { id }) {
  await until(async () => (await queue.getJobState(id)) === 'completed');
  return (await queue.getJob(id)).returnvalue;
}

test('the documented processor: a completed job that is retried returns its first result', async () => {
  const app = await startApp({
    imports: [BullModule.registerQueue({ name: 'invoices', connection: connection() })],
    providers: [InvoicesProcessor],
    typeorm: { entities: [Invoice] },
  });
  opened.push(app);
  const queue = app.app.get(getQueueToken('invoices'));
  const job = await queue.add('invoice', { orderId: 'o1', amount: 5 });
  const first = await completed(queue, job);
  await job.retry('completed');
  expect(await completed(queue, job)).toEqual(first);
  expect(app.outcomes.map(({ type }) => type)).toEqual(['executed', 'replayed']);
  expect(await app.count('invoice')).toBe(1);
});

test('failing before the commit, then after it, with changed data: one effect', async () => {
  const queue = work('charges', async (job) => {
    await job.updateData({ attempt: job.attemptsMade });
    const fails = (attempt) => job.attemptsMade === attempt && Promise.reject(new Error('No'));
    const ran = await runOnce(job, () => save().then(() => fails(0)));
    await fails(1);
    return ran.replayed;
  });
  expect(await completed(queue, await queue.add('charge', {}, { attempts: 3 }))).toBe(true);
  expect(await t.charges()).toBe(1);
});

test('a job that stalls and is given out again while it still runs: one effect', async () => {
  const held = gate();
  let deliveries = 0;
  const processor = (job) => (deliveries++, runOnce(job, () => held.pass().then(save)));
  const stalling = { skipLockRenewal: true, lockDuration: 300, stalledInterval: 200 };
  const queue = work('charges', processor, { ...stalling, concurrency: 2, maxStalledCount: 100 });
  const job = await queue.add('charge', {}, { attempts: 100 });
  await until(() => deliveries >= 2);
  held.open();
  expect((await completed(queue, job)).replayed).toBe(true);
  expect(await t.charges()).toBe(1);
});

test('ids that restart after the queue is emptied do not swallow a new job', async () => {
  const queue = work('charges', (job) => runOnce(job));
  const first = await queue.add('charge', {});
  await completed(queue, first);
  await queue.obliterate();
  const second = await queue.add('charge', {});
  expect(second.id).toBe(first.id);
  expect((await completed(queue, second)).replayed).toBe(false);
  expect(await t.charges()).toBe(2);
});

test('the same id at the same moment in two queues is two jobs', async () => {
  const timestamp = Date.now();
  for (const name of ['charges', 'refunds']) {
    const queue = work(name, (job) => runOnce(job));
    const job = await queue.add('same', {}, { timestamp });
    expect([job.id, (await completed(queue, job)).replayed]).toEqual(['1', false]);
  }
  expect(await t.charges()).toBe(2);
});
