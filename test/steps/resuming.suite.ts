import { HttpException } from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { newKey } from '../support/http-client.js';
import { gate, until } from '../support/waiting.js';
import { checkout, failOnceAt, fakeProcessor, refusal } from './checkout.js';

export function resuming(t) {
  test('a retry runs the handler from the top, and no finished step again', async () => {
    const [processor, points, fail] = [fakeProcessor(), [], failOnceAt('booked')];
    t.script.handler = checkout(processor, (point) => (points.push(point), fail(point)));
    expect((await t.post('/run', { key: t.key })).status).toBe(500);
    const second = await t.post('/run', { key: t.key });
    expect(second).toMatchObject({ status: 201, replayed: false });
    expect(points).toEqual(['ordered', 'charged', 'booked', 'booked']);
    expect(await t.sql('SELECT id AS order, reference AS charge FROM charges')).toEqual([
      second.json,
    ]);
    expect(await t.post('/run', { key: t.key })).toMatchObject({
      text: second.text,
      replayed: true,
    });
    expect(t.script.runs).toBe(2);
  });

  test('a call that was made but not saved is made again for the same order, with the same key', async () => {
    const processor = fakeProcessor();
    t.script.handler = checkout(processor, failOnceAt('charged'));
    await t.post('/run', { key: t.key });
    const { json } = await t.post('/run', { key: t.key });
    expect([...processor.charges.values()]).toEqual([
      { id: json.charge, order: json.order, amount: 1 },
    ]);
    expect(await t.charges()).toBe(1);
  });

  test('another body is refused as soon as the first step has begun', async () => {
    t.script.handler = checkout(fakeProcessor(), failOnceAt('ordered'));
    await t.post('/run', { key: t.key, body: { amount: 100 } });
    const larger = await t.post('/run', { key: t.key, body: { amount: 5000 } });
    expect([refusal(larger), t.script.runs]).toEqual([[422, 'idempotency_key_reused'], 1]);
    expect((await t.post('/run', { key: t.key, body: { amount: 100 } })).status).toBe(201);
  });

  test('a result is the same on every attempt, and has no excluded field', async () => {
    class User {
      name = 'Ann';
      @Exclude() hash = 'secret';
    }
    const results = [
      { at: new Date(0), no: undefined },
      undefined,
      null,
      '',
      0,
      'a\0\ud800😀',
      new User(),
    ];
    const seen = [];
    t.script.handler = async ({ idempotency, run }) => {
      const own = [];
      for (const [index, result] of results.entries())
        own.push(await idempotency.step(`s${index}`, () => result));
      seen.push(own);
      if (run === 1) throw new Error('A passing fault');
    };
    await t.post('/run', { key: t.key });
    await t.post('/run', { key: t.key });
    const json = [...results.slice(0, -1), { name: 'Ann' }];
    expect(seen).toEqual([json, json]);
  });

  test("a step's key differs by step, key and client, and on a key's next use", async () => {
    const keys = [];
    t.script.handler = async ({ idempotency }) => {
      for (const name of ['a', 'b']) await idempotency.step(name, ({ key }) => void keys.push(key));
    };
    for (const request of [{ key: t.key }, { key: t.key, client: 'bob' }, {}])
      await t.post('/run', request);
    await t.idempotency.forget({ clientId: 'alice', key: t.key });
    await t.post('/run', { key: t.key });
    expect(new Set(keys).size).toBe(8);
  });

  test('recover runs in place of work, and only after an attempt that began the step', async () => {
    const calls = [];
    const call =
      (name) =>
      ({ key }) => {
        if (calls.push([name, key]) < 3) throw new Error('No answer');
        return name;
      };
    t.script.handler = async ({ idempotency, run }) => {
      await idempotency.step('first', () => {});
      if (run === 1) throw new Error('Before the step');
      const result = await idempotency.step('send', call('work'), { recover: call('recover') });
      if (run === 4) throw new Error('After the step');
      return result;
    };
    for (let run = 1; run <= 4; run++)
      expect((await t.post('/run', { key: t.key })).status).toBe(500);
    expect((await t.post('/run', { key: t.key })).text).toBe('recover');
    expect(calls).toEqual(['work', 'recover', 'recover'].map((name) => [name, calls[0][1]]));
  });

  test.each(['charged', 'booked'])(
    'a 4xx when %s is final, and finished steps stay',
    async (point) => {
      t.script.handler = checkout(
        fakeProcessor(),
        failOnceAt(point, new HttpException('Declined', 402)),
      );
      expect((await t.post('/run', { key: t.key })).status).toBe(402);
      expect(await t.post('/run', { key: t.key })).toMatchObject({ status: 402, replayed: true });
      expect([await t.charges(), await t.unfinished()]).toEqual([1, []]);
    },
  );

  test('a 5xx before the first step of a retry is not final either', async () => {
    const handler = checkout(fakeProcessor(), failOnceAt('charged'));
    t.script.handler = (context) =>
      context.run === 2 ? Promise.reject(new Error('Early')) : handler(context);
    const statuses = [];
    while (statuses.length < 3) statuses.push((await t.post('/run', { key: t.key })).status);
    expect(statuses).toEqual([500, 500, 201]);
  });

  test('the key stays locked between steps, so duplicates wait and run nothing', async () => {
    const [processor, held] = [fakeProcessor(), gate()];
    t.script.handler = checkout(processor, (point) => point === 'charged' && held.pass());
    const first = t.post('/run', { key: t.key });
    await held.reached;
    const duplicate = t.post('/run', { key: t.key });
    expect(await t.idempotency.find({ clientId: 'alice', key: t.key })).toMatchObject({
      state: 'in_flight',
    });
    expect(await t.idempotency.forget({ clientId: 'alice', key: t.key })).toBe(false);
    held.open();
    expect([(await duplicate).text, t.script.runs]).toEqual([(await first).text, 1]);
  });

  test('an afterCommit callback of a finished step runs once, whatever becomes of the attempt', async () => {
    const called = [];
    t.script.handler = async ({ idempotency, run }) => {
      await idempotency.step('a', () => idempotency.afterCommit(() => called.push('a')));
      await idempotency.step('b', () => {
        idempotency.afterCommit(() => called.push(`b${run}`));
        if (run === 1) throw new Error('A passing fault');
      });
    };
    await t.post('/run', { key: t.key });
    await t.post('/run', { key: t.key });
    await until(() => called.includes('b2'));
    expect(called).toEqual(['a', 'b2']);
  });

  test('run() resumes, and refuses another payload', async () => {
    const processor = fakeProcessor();
    const handler = checkout(processor, failOnceAt('charged'));
    const context = { idempotency: t.idempotency, charges: t.dataSource.getRepository('charges') };
    const address = { consumer: 'billing', key: ['order', newKey()] };
    const run = (payload) => t.idempotency.run({ ...address, payload }, () => handler(context));
    await expect(run(1)).rejects.toThrow('A passing fault');
    const [entry] = await t.unfinished();
    expect(entry).toMatchObject({ consumer: 'billing', route: 'run' });
    expect(await t.idempotency.find(entry)).toMatchObject({ state: 'unfinished' });
    await expect(run(2)).rejects.toMatchObject({ code: 'idempotency_key_reused' });
    const { result } = await run(1);
    expect(await run(1)).toEqual({ result, replayed: true });
    expect([processor.charges.size, await t.charges(), await t.unfinished()]).toEqual([1, 1, []]);
  });
}
