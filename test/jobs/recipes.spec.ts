import PgBoss from 'pg-boss';
import { createQueues } from '../../docs/snippets/job-queue.js';
import { startAppProcess } from '../support/app-process.js';
import { createDatabase } from '../support/database.js';
import { send } from '../support/http-client.js';
import { until } from '../support/waiting.js';

// One payment and one report go through every crash in turn, since each start takes a while.

let database, boss, app, location;

const sql = async (text) => (await boss.getDb().executeSql(text)).rows;
const count = async (from) => (await sql(`SELECT count(*)::int FROM ${from}`))[0].count;
const get = (path, client) => send(app.url + path, { method: 'GET', client });
const pay = () => send(`${app.url}/payments`, { key: 'pay', body: { orderId: 'o1', amount: 5 } });
const order = (client) => send(`${app.url}/reports`, { key: 'report', client });
const bothAreHeld = () => until(async () => (await get('/state')).json.held === 2);

const books = async () => ({
  payments: await count('payment'),
  invoices: await count('invoice'),
  reports: (await sql('SELECT status FROM report')).map(({ status }) => status),
  jobs: await count('pgboss.job'),
});

async function start(HOLD = '') {
  const env = { DATABASE_URL: database.url, HOLD };
  app = await startAppProcess(['build/test/jobs/recipes.process.js'], env);
}

/** Moves pg-boss's clock past the expiry of abandoned jobs, and past the pause before a retry. */
async function redeliver() {
  await sql(`UPDATE pgboss.job SET started_on = now() - interval '1 hour' WHERE state = 'active'`);
  await boss.expire();
  await sql('UPDATE pgboss.job SET start_after = now()');
}

beforeAll(async () => {
  database = await createDatabase();
  const settings = { connectionString: database.directUrl, supervise: false, schedule: false };
  boss = await new PgBoss(settings).start();
  await createQueues(boss);
});

afterAll(() => Promise.all([app?.server.abort(), boss?.stop({ graceful: false })]));

test('kill -9 before a request commits leaves neither its row nor its job', async () => {
  await start('request');
  const requests = Promise.allSettled([pay(), order()]);
  await bothAreHeld();
  await app.server.abort();
  await requests;
  expect(await books()).toEqual({ payments: 0, invoices: 0, reports: [], jobs: 0 });
});

test('retried requests add one job each, and a 202 is replayed with its Location', async () => {
  await start('worker');
  expect([(await pay()).replayed, (await pay()).replayed]).toEqual([false, true]);
  const first = await order();
  ({ location } = first.headers);
  expect([first.status, location]).toEqual([202, `/reports/${first.json.id}`]);
  expect(await order()).toMatchObject({ status: 202, replayed: true, headers: { location } });
  expect((await get(location)).json.status).toBe('pending');
  expect(await count('pgboss.job')).toBe(2);
});

test('kill -9 before a worker commits leaves none of its writes', async () => {
  await bothAreHeld();
  await app.server.abort();
  expect(await books()).toEqual({ payments: 1, invoices: 0, reports: ['pending'], jobs: 2 });
});

test('after kill -9 between its commit and the end of its job, a worker does not run again', async () => {
  await redeliver();
  await start('committed');
  await bothAreHeld();
  await app.server.abort();
  expect(await count(`pgboss.job WHERE state = 'active'`)).toBe(2);

  await redeliver();
  await start();
  await until(async () => (await count(`pgboss.job WHERE state = 'completed'`)) === 2);
  expect((await get('/state')).json.workerRuns).toBe(0);
  expect(await books()).toEqual({ payments: 1, invoices: 1, reports: ['done'], jobs: 2 });
});

test('polling shows the result to its owner alone, while the key still replays the 202', async () => {
  expect((await get(location)).json).toMatchObject({ status: 'done', text: 'For alice' });
  expect((await get(location, 'bob')).status).toBe(404);
  expect((await order()).json.status).toBe('pending');
});

test('a report whose attempts are used up is marked as failed', async () => {
  await sql(`UPDATE pgboss.queue SET retry_limit = 0 WHERE name = 'reports'`);
  const { headers } = await order('unlucky');
  await until(async () => (await get(headers.location, 'unlucky')).json.status !== 'pending');
  expect((await get(headers.location, 'unlucky')).json.status).toBe('failed');
});

test('a payment whose job cannot be added is undone', async () => {
  await sql(`DELETE FROM pgboss.job WHERE name = 'invoices'`);
  await boss.deleteQueue('invoices');
  const { status } = await send(`${app.url}/payments`, { body: { orderId: 'o2', amount: 5 } });
  expect([status, await count('payment')]).toEqual([500, 1]);
});
