import { BadRequestException, UseGuards } from '@nestjs/common';
import { webhook } from 'nestjs-idempotency-keys';
import { ANY_PLATFORM } from '../support/app.js';
import { useApp } from '../support/suite.js';

const eventId = (context) => context.switchToHttp().getRequest().body?.id;

describe.each(ANY_PLATFORM)('a webhook on %s', (platform) => {
  const signed = (context) => context.switchToHttp().getRequest().headers.signature === 'good';
  const t = useApp({
    platform,
    route: webhook({ provider: 'processor', eventId }),
    decorators: [UseGuards({ canActivate: signed })],
    options: { required: false, clientId: () => 'someone' },
  });
  const deliver = (body, signature = 'good') =>
    t.post('/run', { body, key: null, client: null, headers: { signature } });

  test('takes effect once for each event id, however redeliveries differ', async () => {
    await deliver({ id: 'evt_1', attempt: 1 });
    expect(await deliver({ id: 'evt_1', attempt: 2 })).toMatchObject({
      status: 201,
      replayed: true,
    });
    expect((await deliver({ id: 'evt_2' })).replayed).toBe(false);
    expect(await t.charges()).toBe(2);
  });

  test("keeps its keys in the provider's scope, for 7 days", async () => {
    await deliver({ id: 'evt_1' });
    const { record } = await t.idempotency.find({ consumer: 'processor', key: 'evt_1' });
    expect(record.expiresAt - record.createdAt).toBe(7 * 86_400_000);
    expect(await t.idempotency.find({ clientId: 'processor', key: 'evt_1' })).toBeUndefined();
  });

  test.each([
    [new Error('Broken'), 500],
    [new BadRequestException('Too early'), 400],
  ])('does not store %p, so the redelivery runs', async (error, status) => {
    t.script.handler = async ({ charges, run }) => {
      await charges.save({});
      if (run === 1) throw error;
    };
    expect((await deliver({ id: 'evt_1' })).status).toBe(status);
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
    expect(await deliver({ id: 'evt_1' })).toMatchObject({ status: 201, replayed: false });
    expect(await t.charges()).toBe(1);
  });

  test('checks the signature of a duplicate too, and a forgery uses up no id', async () => {
    expect((await deliver({ id: 'evt_1' }, 'forged')).status).toBe(403);
    expect((await deliver({ id: 'evt_1' })).replayed).toBe(false);
    expect((await deliver({ id: 'evt_1' }, 'forged')).status).toBe(403);
  });

  test('refuses an event without an id', async () => {
    expect((await deliver({})).json.code).toBe('idempotency_key_missing');
    expect(t.script.runs).toBe(0);
  });
});

test.each([[{ provider: 'processor' }], [{ eventId }], [{ provider: 'processor', eventId: 'id' }]])(
  'webhook(%p) names what it needs',
  (options) => expect(() => webhook(options)).toThrow(/"provider".*"eventId"/),
);
