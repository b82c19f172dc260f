import { Charge } from '../support/charge.entity.js';
import { useApp } from '../support/suite.js';
import { gate, sleep } from '../support/waiting.js';

const t = useApp();
const address = { clientId: 'alice', key: 'k' };
const save = () => t.dataSource.manager.save(Charge, { amount: 1 });

test('find() shows what the client was sent', async () => {
  expect(await t.idempotency.find(address)).toBeUndefined();
  const answer = await t.post('/run', { key: 'k' });
  expect(await t.idempotency.find(address)).toMatchObject({
    state: 'finished',
    record: { answer: { status: 201, body: answer.bytes } },
  });
  expect(await t.idempotency.find({ ...address, clientId: 'bob' })).toBeUndefined();
});

test('forget() lets that one key run again', async () => {
  for (const client of ['alice', 'bob']) await t.post('/run', { key: 'k', client });
  expect(await t.idempotency.forget(address)).toBe(true);
  expect(await t.idempotency.forget(address)).toBe(false);
  expect((await t.post('/run', { key: 'k' })).replayed).toBe(false);
  expect((await t.post('/run', { key: 'k', client: 'bob' })).replayed).toBe(true);
});

test('forget() leaves a running request alone', async () => {
  const held = gate();
  const running = t.idempotency.run(address, held.pass);
  await held.reached;
  expect(await t.idempotency.forget(address)).toBe(false);
  held.open();
  await running;
  expect((await t.idempotency.run(address, save)).replayed).toBe(true);
});

test('a key of several parts is found by those parts', async () => {
  await t.idempotency.run({ consumer: 'billing', key: ['order', 7] }, save);
  expect(await t.idempotency.forget({ consumer: 'billing', key: ['order', '7'] })).toBe(true);
});

test.each(['find', 'forget'])('%s() refuses an incomplete address', async (method) => {
  await expect(t.idempotency[method]({ key: 'k' })).rejects.toThrow('No client identity');
  await expect(t.idempotency[method]({ clientId: 'a' })).rejects.toThrow('idempotency key');
});

test('prune() deletes and counts only expired keys', async () => {
  await t.idempotency.run({ ...address, key: 'old', ttlMs: 1 }, save);
  await t.idempotency.run(address, save);
  await sleep(10);
  expect(await t.idempotency.prune()).toBe(1);
  expect(await t.sql('SELECT key FROM idempotency_keys')).toEqual([{ key: 'k' }]);
});
