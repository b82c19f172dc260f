import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Idempotent, jobKey } from 'nestjs-idempotency-keys';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { useApp } from '../support/suite.js';
import { gate, sleep } from '../support/waiting.js';

const t = useApp();
const address = { clientId: 'alice', key: 'k' };
const save = () => t.dataSource.manager.save(Charge, { amount: 1 });

describe('run()', () => {
  test('runs once, and every call gets the same result', async () => {
    const work = async () => ({ ...(await save()), at: new Date(0) });
    const first = await t.idempotency.run({ ...address, payload: 1 }, work);
    expect(first).toMatchObject({ replayed: false, result: { at: '1970-01-01T00:00:00.000Z' } });
    expect(await t.idempotency.run({ ...address, payload: 1 }, work)).toEqual({
      ...first,
      replayed: true,
    });
    await expect(t.idempotency.run({ ...address, payload: 2 }, work)).rejects.toMatchObject({
      code: 'idempotency_key_reused',
    });
    expect(await t.charges()).toBe(1);
  });

  test('rolls a failure back and does not store it', async () => {
    const work = () => save().then(() => Promise.reject(new Error('Broken')));
    await expect(t.idempotency.run(address, work)).rejects.toThrow('Broken');
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  });

  test('shares the fate of the request that it is called in', async () => {
    t.script.handler = async ({ idempotency }) => {
      await idempotency.run({ consumer: 'inner', key: 'k' }, save);
      throw new Error('Broken');
    };
    await t.post('/run');
    expect(await t.charges()).toBe(0);
    expect(await t.idempotency.find({ consumer: 'inner', key: 'k' })).toBeUndefined();
  });
});

describe('for support staff', () => {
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
});

describe('a BullMQ processor', () => {
  @Processor('charges')
  class OnMethod extends WorkerHost {
    @Idempotent()
    async process() {}
  }

  @Idempotent()
  @Processor('charges')
  class OnClass extends WorkerHost {
    async process() {}
  }

  test.each([OnMethod, OnClass])('with the decorator stops the app: %p', async (provider) => {
    await expect(startApp({ providers: [provider] })).rejects.toThrow('run(jobKey(job), work)');
  });

  test("jobKey() refuses a job's data in place of the job", () => {
    expect(() => jobKey({ id: '1', amount: 5 })).toThrow('needs a BullMQ job');
  });
});
