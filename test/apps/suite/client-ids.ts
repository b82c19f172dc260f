import { ForbiddenException } from '@nestjs/common';
import { logs } from '../../support/app.js';
import { closeApps, oneApp } from '../../support/suite.js';

export function clientIdTests() {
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

  test("a function's own exception is the answer", async () => {
    const t = await withClientId(() => Promise.reject(new ForbiddenException()));
    expect((await t.post('/run')).status).toBe(403);
  });
}
