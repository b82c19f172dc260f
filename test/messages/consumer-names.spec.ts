import { Scope } from '@nestjs/common';
import { consumer } from '../support/scripted.consumer.js';
import { until } from '../support/waiting.js';
import { closeTcp, key, m1, replying, startTcp } from './tcp.js';

afterEach(closeTcp);

test.each([Scope.DEFAULT, Scope.REQUEST])(
  'two consumers of one event each run once, and keep their keys for 7 days (scope %d)',
  async (scope) => {
    const both = ['Billing', 'Audit'].map((name) => consumer({ name, scope, options: { key } }));
    const t = await startTcp(both);
    for (let i = 0; i < 2; i++) t.client.emit('charge', m1);
    await until(() => t.outcomes.length === 4);
    expect(both.map(({ runs }) => runs)).toEqual([1, 1]);
    expect(
      await t.sql(`SELECT client_id, key, (expires_at - created_at)::text AS lives
                       FROM idempotency_keys ORDER BY 1`),
    ).toEqual([
      { client_id: 'consumer:Audit.handle', key: 'm1', lives: '7 days' },
      { client_id: 'consumer:Billing.handle', key: 'm1', lives: '7 days' },
    ]);
  },
);

test('an explicit name survives renaming the class', async () => {
  const options = { consumer: 'billing' };
  const before = await startTcp([replying({ name: 'Old', options })]);
  const reply = await before.ask(m1);
  const after = await startTcp([replying({ name: 'New', options })], {
    database: before.database,
  });
  expect(await after.ask(m1)).toEqual(reply);
  expect(await after.charges()).toBe(1);
});

const named = { consumer: 'billing' };
test.each([
  ['one name on one pattern', [{ options: named }, { name: 'Audit', options: named }]],
  [
    'one pattern spelled in two orders',
    [{ pattern: { a: 1, b: 2 } }, { pattern: { b: 2, a: 1 } }].map((one) => ({
      ...one,
      options: named,
    })),
  ],
])('%s stops the app', async (_, configs) => {
  await expect(startTcp(configs.map(consumer))).rejects.toThrow('its own "consumer"');
});

test('one name can serve several patterns', async () => {
  const both = ['charge', 'refund'].map((pattern) => replying({ pattern, options: named }));
  const t = await startTcp(both);
  await t.ask(m1);
  expect(await t.ask(m1, 'refund')).toMatchObject({ code: 'idempotency_key_reused' });
});

test.each([
  [{}, 'Billing.handle'],
  [{ clientId: 'public' }, 'public'],
  [{ clientId: () => 'tenant' }, 'Billing.handle'],
])('with %p and no name, the app stops and names the scope of its old keys', (options, old) =>
  expect(startTcp([consumer({ options: { consumer: undefined, ...options } })])).rejects.toThrow(
    new RegExp(`Billing.handle: a message handler needs a "consumer".* consumer: "${old}"`),
  ),
);

test('two services with one class name and one database each run every event', async () => {
  const [billing, shipping] = ['billing', 'shipping'].map((name) =>
    replying({ name: 'OrdersController', options: { consumer: name } }),
  );
  const first = await startTcp([billing]);
  const second = await startTcp([shipping], { database: first.database });
  for (let id = 0; id < 10; id++) await Promise.all([first.ask({ id }), second.ask({ id })]);
  expect([billing.runs, shipping.runs]).toEqual([10, 10]);
});
