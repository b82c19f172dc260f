import { join } from 'node:path';
import { ClientProxyFactory, Transport } from '@nestjs/microservices';
import { firstValueFrom } from 'rxjs';
import { freePort, queryOnce } from '../../libs/local-postgres/src/index.js';
import { startAppProcess } from '../support/app-process.js';
import { createDatabase } from '../support/database.js';
import { multipart, newKey, send } from '../support/http-client.js';
import { startStripeMock } from '../support/stripe-mock.js';
import { gate, until } from '../support/waiting.js';

/** Every place where the library leans on the insides of Nest or TypeORM. */
export function describeRunningApp(folder, platform) {
  let app, database, messages, key, stripe;
  const sql = (text) => queryOnce(database.directUrl, text);
  const amounts = async () =>
    (await sql('SELECT amount FROM charges ORDER BY 1')).map((row) => row.amount);
  const post = (path, body, request) => send(app.url + path, { key, body, ...request });
  const message = (payload) => firstValueFrom(messages.send('charge', { id: key, ...payload }));

  async function firstAndRetry(...request) {
    const first = await post(...request);
    const retry = await post(...request);
    expect([first.replayed, retry.replayed]).toEqual([false, true]);
    expect([retry.status, retry.text]).toEqual([first.status, first.text]);
    return [first, retry];
  }

  function start(port) {
    const env = { DATABASE_URL: database.url, PLATFORM: platform, TCP_PORT: String(port) };
    const STRIPE_CONFIG = JSON.stringify(stripe.config);
    return startAppProcess([join(folder(), 'dist/main.js')], { ...env, STRIPE_CONFIG });
  }

  beforeAll(async () => {
    [database, stripe] = [await createDatabase(), await startStripeMock()];
    const port = await freePort();
    app = await start(port);
    const options = { host: '127.0.0.1', port };
    messages = ClientProxyFactory.create({ transport: Transport.TCP, options });
  });

  beforeEach(() => {
    key = newKey();
    return sql('TRUNCATE charges, idempotency_keys');
  });

  afterAll(async () => {
    await messages?.close();
    await app?.server.abort();
    await stripe?.stop();
  });

  test('charges once and replays the answer', async () => {
    const [first] = await firstAndRetry('/charges', { amount: 5 });
    expect([first.status, first.json.data.amount]).toEqual([201, 5]);
    expect(await amounts()).toEqual([5]);
  });

  test('gives twenty duplicates at once the same answer', async () => {
    const tries = Array.from({ length: 20 }, () => post('/charges', { amount: 5 }));
    const answers = await Promise.all(tries);
    expect(answers.map(({ status }) => status)).toEqual(Array(20).fill(201));
    expect(new Set(answers.map(({ text }) => text)).size).toBe(1);
    expect(await amounts()).toEqual([5]);
  });

  test('refuses a reused key and a missing one, with their codes', async () => {
    await post('/charges', { amount: 5 });
    const reused = await post('/charges', { amount: 6 });
    const missing = await post('/charges', { amount: 7 }, { key: null });
    expect([reused.status, reused.json.code]).toEqual([422, 'idempotency_key_reused']);
    expect([missing.status, missing.json.code]).toEqual([400, 'idempotency_key_missing']);
    expect(await amounts()).toEqual([5]);
  });

  test('commits parallel saves, inner transactions, builders and runners', async () => {
    const [first] = await firstAndRetry('/every-way', { thenThrow: false });
    expect(first.status).toBe(201);
    expect(await amounts()).toEqual([1, 2, 3, 5, 6, 7, 8]);
  });

  test('rolls all of those back when the handler throws, and stores the error', async () => {
    const [first] = await firstAndRetry('/every-way', { thenThrow: true });
    expect([first.status, first.json.written]).toEqual([409, 7]);
    expect(await amounts()).toEqual([]);
  });

  test('keeps replays out of a global interceptor', async () => {
    const [first] = await firstAndRetry('/charges', { amount: 5 });
    const next = await post('/charges', { amount: 6 }, { key: newKey() });
    expect(next.json.seen).toBe(first.json.seen + 1);
  });

  test('replays what an @Res() handler sent', async () => {
    const [first, retry] = await firstAndRetry('/by-hand', {});
    expect([first.status, first.text]).toEqual([202, 'accepted']);
    const [{ id }] = await sql('SELECT id FROM charges');
    expect(retry.headers['x-charge']).toBe(String(id));
  });

  test('lets the corrected request use a key that a pipe rejected', async () => {
    expect((await post('/charges', { amount: 'five' })).status).toBe(400);
    expect((await post('/charges', { amount: 5 })).status).toBe(201);
    expect(await amounts()).toEqual([5]);
  });

  test('never shows the success of a commit that failed', async () => {
    await sql('INSERT INTO charges (amount) VALUES (1)');
    const returned = await post('/charges', { amount: 1 });
    const byHand = await post('/by-hand', {}, { key: newKey() });
    expect([returned.status, byHand.status]).toEqual([500, 500]);
    expect(byHand.headers['x-charge']).toBeUndefined();
    expect(await amounts()).toEqual([1]);
  });

  if (platform === 'express') {
    test('tells uploads apart by their content', async () => {
      const upload = async (receipt) => {
        const { body, headers } = await multipart({}, { receipt });
        const { status, replayed } = await post('/uploads', body, { headers });
        return [status, replayed];
      };
      expect(await upload('abc')).toEqual([201, false]);
      expect(await upload('abc')).toEqual([201, true]);
      expect(await upload('abd')).toEqual([422, false]);
      expect(await amounts()).toEqual([3]);
    });
  }

  test("keeps an order open through Stripe's 409, after a kill -9 during a slow charge", async () => {
    const [doomed, slow] = [await start(await freePort()), gate()];
    const request = { key, body: { amount: 5 }, headers: { host: 'api.test' } };
    stripe.during = slow.pass;
    const lost = send(`${doomed.url}/orders`, request).catch(() => {});
    await Promise.race([slow.reached, lost]);
    await doomed.server.stop('SIGKILL');

    const { status } = await post('/orders', request.body, request);
    expect([status >= 500, stripe.conflicts]).toEqual([true, 1]);
    slow.open();
    await until(() => stripe.charges.length);
    const [retry] = await firstAndRetry('/orders', request.body, request);
    expect([retry.status, stripe.charges]).toEqual([201, [{ id: retry.json.data, amount: 5 }]]);
    expect(await amounts()).toEqual([5]);
  });

  test('runs a TCP message once and repeats its reply', async () => {
    const reply = await message({ amount: 5 });
    expect(reply).toEqual({ id: expect.any(Number), amount: 5 });
    expect(await message({ amount: 5 })).toEqual(reply);
    expect(await amounts()).toEqual([5]);
  });

  test('rolls a failed message back and frees its key', async () => {
    await expect(message({ amount: -5 })).rejects.toMatchObject({ status: 'error' });
    await message({ amount: 5 });
    expect(await amounts()).toEqual([5]);
  });

  test("ran the exported migration with the app's own", async () => {
    const ran = await sql('SELECT name FROM migrations');
    expect(ran).toContainEqual({ name: 'CreateIdempotencyKeys1798675200000' });
  });

  test('documents the header and the refusals in Swagger', async () => {
    const { paths } = (await send(`${app.url}/openapi`, { method: 'GET' })).json;
    const { parameters, responses } = paths['/charges'].post;
    expect(parameters).toMatchObject([{ name: 'Idempotency-Key', in: 'header', required: true }]);
    expect(Object.keys(responses)).toEqual(['201', '400', '409', '422']);
  });
}
