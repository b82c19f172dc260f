import { ForbiddenException } from '@nestjs/common';
import { webhook } from 'nestjs-idempotency-keys';
import { logs } from '../support/app.js';
import { closeApps, oneApp } from '../support/suite.js';
import { until } from '../support/waiting.js';

afterEach(closeApps);

const requestOf = (context) => context.switchToHttp().getRequest();
const withClientId = (clientId) => oneApp({ options: { clientId } });

test('a list keeps tenants apart, and is the address of their keys', async () => {
  const t = await withClientId((context) => [requestOf(context).headers['x-tenant'], 7]);
  const send = (tenant) => t.post('/run', { key: 'k', headers: { 'x-tenant': tenant } });
  for (const tenant of ['a', 'b', 'a']) expect((await send(tenant)).status).toBe(201);
  expect(t.script.runs).toBe(2);

  for (const clientId of [['a', 7], ['a', '7'], '["a","7"]']) {
    expect(await t.idempotency.find({ clientId, key: 'k' })).toMatchObject({ state: 'finished' });
  }
  expect(await t.idempotency.forgetClient(['a', 7])).toBe(1);
  expect([(await send('a')).replayed, (await send('b')).replayed]).toEqual([false, true]);
});

test('a list with a missing or unusable part is refused, and the log says which', async () => {
  let list;
  const t = await withClientId(() => list);
  for (const [bad, reason] of [
    [['a', undefined], 'part 2'],
    [[null, 7], 'part 1'],
    [['a', 7, ''], 'part 3'],
    [['a', 7, 7, {}], 'part 4'],
    [[], 'the list is empty'],
    [['a'.repeat(200), 'b'.repeat(200)], '255 characters'],
  ]) {
    list = bad;
    expect((await t.post('/run')).json.code).toBe('idempotency_client_missing');
    expect(logs.join()).toContain(reason);
  }
  expect(t.script.runs).toBe(0);
});

test('a function that reads what no guard has set: the log names the fix', async () => {
  const t = await withClientId((context) => requestOf(context).account.id);
  expect((await t.post('/run')).json.code).toBe('idempotency_client_missing');
  expect(logs.join()).toMatch(/reading 'id'.*its guard\?.*consumer/);
});

test('an instance with vary: [] and one with the default finish and replay for each other', async () => {
  const plain = await oneApp({ options: { vary: [] } });
  const varied = await oneApp({ database: plain.database });
  const send = (t, key, tenant = 'a') => t.post('/run', { key, headers: { 'x-tenant': tenant } });
  await send(plain, 'earlier');
  expect((await send(plain, 'earlier', 'b')).replayed).toBe(true);
  expect((await send(varied, 'earlier')).replayed).toBe(true);
  expect(logs.join()).toContain('only one of the two tries was compared by "vary"');
  await send(varied, 'later');
  expect((await send(plain, 'later')).replayed).toBe(true);
  expect((await send(plain, 'later', 'b')).status).toBe(422);

  plain.script.handler = ({ idempotency }) =>
    idempotency.step('charge', () => 1).then(() => Promise.reject(new Error('Down')));
  varied.script.handler = ({ idempotency }) => idempotency.step('charge', () => 2);
  expect((await send(plain, 'begun')).status).toBe(500);
  await until(async () => (await plain.locks()) === 0);
  expect((await varied.post('/run', { key: 'begun', body: { a: 1 } })).status).toBe(422);
  expect(Date.now() - varied.outcomes.at(-1).firstUsedAt).toBeLessThan(60_000);
  expect(await send(varied, 'begun')).toMatchObject({ status: 201, text: '1' });
});

test("the module's vary leaves a shared route its credentials", async () => {
  const options = { vary: ['x-shop'], encryption: false };
  const t = await oneApp({ options, route: { consumer: 'refresh' } });
  const send = (headers) =>
    t.post('/run', { key: 'k', headers: { cookie: 'a', 'x-shop': 'a', ...headers } });
  const answers = [await send(), await send({ cookie: 'b' }), await send({ 'x-shop': 'b' })];
  expect(answers.map(({ status }) => status)).toEqual([201, 422, 422]);
});

test('a route with a consumer needs a word on encryption, unless it is a webhook', async () => {
  const route = { consumer: 'sign-up' };
  await expect(oneApp({ route })).rejects.toThrow(/Scripted\.run.*"encryption: false"/);
  await oneApp({ route, options: { encryption: { keys: [`${'A'.repeat(43)}=`] } } });
  await oneApp({ route: { ...webhook({ provider: 'p', eventId: () => 1 }), ttlMs: 1_000 } });
});

test.each([{ vary: 'x-shop' }, { vary: ['x shop'] }, { docsUrl: '/docs' }])(
  '%j stops the start',
  (options) => expect(oneApp({ options })).rejects.toThrow(`"${Object.keys(options)}" must be`),
);

test("a function's own exception is the answer", async () => {
  const t = await withClientId(() => Promise.reject(new ForbiddenException()));
  expect((await t.post('/run')).status).toBe(403);
});
