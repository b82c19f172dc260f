import { sleep } from '../support/waiting.js';
import { checkout, failOnceAt, fakeProcessor, leaveUnfinished, stepsNamed } from './checkout.js';

export function unfinished(t) {
  test('"charged, then failed" can be told from "never sent"', async () => {
    const processor = fakeProcessor();
    t.script.handler = checkout(processor, failOnceAt('charged'));
    await t.post('/run', { key: t.key });
    expect(await t.idempotency.find({ clientId: 'alice', key: 'never sent' })).toBeUndefined();
    expect(await t.idempotency.find({ clientId: 'alice', key: t.key })).toMatchObject({
      state: 'unfinished',
    });

    const [[key, { order }]] = processor.charges;
    const time = expect.any(Date);
    expect(await t.unfinished()).toEqual([
      {
        ...{ clientId: 'alice', key: t.key, route: t.outcomes[0].operation },
        ...{ startedAt: time, updatedAt: time, expiresAt: time },
        steps: [
          {
            name: 'order',
            key: expect.any(String),
            startedAt: time,
            finishedAt: time,
            result: expect.objectContaining({ id: order }),
          },
          { name: 'charge', key, startedAt: time },
        ],
      },
    ]);
  });

  test('unfinished() lists the oldest first, within its limit and age', async () => {
    for (const key of ['c', 'a', 'b'])
      await leaveUnfinished(t, ['a', 'b'], key).then(() => sleep(2));
    const keys = async (query) => (await t.idempotency.unfinished(query)).map(({ key }) => key);
    expect(await keys({ olderThanMs: 0 })).toEqual(['c', 'a', 'b']);
    expect(await keys({ olderThanMs: 0, limit: 2 })).toEqual(['c', 'a']);
    expect(await keys({ olderThanMs: 600_000 })).toEqual([]);
  });

  test('unfinished() goes on after an entry, even a forgotten one or one of the same instant', async () => {
    t.script.handler = stepsNamed(['a'], { fails: true });
    const clients = ['bob', 'alice', 'consumer:a'];
    await Promise.all(
      clients.flatMap((client) => ['y', 'X', 'z'].map((key) => t.post('/run', { client, key }))),
    );
    const sameInstant = `UPDATE idempotency_steps SET started_at = '2020-01-01 00:00:00.0015Z'`;
    if (await t.count(`pg_tables WHERE tablename = 'idempotency_steps'`)) await t.sql(sameInstant);
    const [all, paged] = [await t.idempotency.unfinished(), []];
    for (let page = 0; page < 6; page++) {
      paged.push(...(await t.idempotency.unfinished({ limit: 2, after: paged.at(-1) })));
      if (page % 2) await t.idempotency.forget(paged.at(-1));
    }
    expect([all.length, paged]).toEqual([9, all]);
  });

  test.each([
    { olderThanMs: -1 },
    { olderThanMs: '5' },
    { limit: 0 },
    { olderThan: 5 },
    { after: 5 },
  ])('unfinished() refuses %j', (query) =>
    expect(t.idempotency.unfinished(query)).rejects.toThrow(`"${Object.keys(query)}"`),
  );

  test('an entry is an address, also for a client whose id looks like a consumer', async () => {
    t.script.handler = stepsNamed([`'"; --`], { fails: true });
    await t.post('/run', { client: 'consumer:{a} 1%', key: '["a"]' });
    const [entry] = await t.unfinished();
    expect(entry).toMatchObject({ clientId: 'consumer:{a} 1%', steps: [{ name: `'"; --` }] });
    expect([await t.idempotency.forget(entry), await t.unfinished()]).toEqual([true, []]);
  });

  test('forget() starts the operation afresh', async () => {
    const [address, ran] = [await leaveUnfinished(t), []];
    expect(await t.idempotency.forget(address)).toBe(true);
    t.script.handler = stepsNamed(['b', 'a'], { ran });
    expect([(await t.post('/run', { ...address, body: {} })).status, ran]).toEqual([
      201,
      ['b', 'a'],
    ]);
  });

  test('forgetClient() removes unfinished operations, and counts each once', async () => {
    await leaveUnfinished(t);
    await t.post('/run', { client: t.key });
    expect(await t.idempotency.forgetClient(t.key)).toBe(1);
    expect(await t.unfinished()).toMatchObject([{ clientId: 'alice' }]);
  });

  describe('after ttlMs', () => {
    const run = (handler) =>
      t.idempotency.run({ clientId: 'alice', key: t.key, ttlMs: 50 }, () => handler(t));

    test('an unfinished operation is neither pruned nor resumed, until forget()', async () => {
      await expect(run(stepsNamed(['a'], { fails: true }))).rejects.toThrow('A passing fault');
      await sleep(80);
      await t.idempotency.prune();
      const ran = [];
      await expect(run(stepsNamed(['a', 'b'], { ran }))).rejects.toMatchObject({
        status: 409,
        code: 'idempotency_outcome_unknown',
      });
      const [entry] = await t.unfinished();
      expect(await t.idempotency.find(entry)).toMatchObject({ state: 'unfinished' });
      expect(await t.idempotency.forget(entry)).toBe(true);
      await run(stepsNamed(['a', 'b'], { ran }));
      expect(ran).toEqual(['a', 'b']);
    });

    test.each(['pruned', 'not pruned'])(
      'a finished key that is %s starts anew, with new step keys',
      async (state) => {
        const handler = ({ idempotency }) => idempotency.step('a', ({ key }) => key);
        const first = await run(handler);
        await sleep(80);
        if (state === 'pruned') await t.idempotency.prune();
        expect((await run(handler)).result).not.toBe(first.result);
      },
    );
  });
}
