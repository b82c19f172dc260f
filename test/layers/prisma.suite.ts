import { gate, sleep } from '../support/waiting.js';
import { barrier, decline } from './promises.suite.js';

export function prismaTests(t) {
  const create = (client, reference, price) =>
    client.charge.create({ data: { reference, amount: 1, lines: { create: [{ price }] } } });

  test.each(['/plain', '/run'])(
    'parallel nested writes are each all or nothing on %s',
    async (path) => {
      const { json } = await t.post(
        async () => {
          const all = await Promise.allSettled(
            [1, 0, 2].map((price) => create(t.client, `r${price}`, price)),
          );
          return all.map(({ status }) => status);
        },
        { path },
      );
      expect(json).toEqual(['fulfilled', 'rejected', 'fulfilled']);
      expect(await t.references()).toEqual(['r1', 'r2']);
    },
  );

  test("an extension's batch, as for a tenant, keeps its setting and joins its own request", async () => {
    const forTenant = (tenant) =>
      t.client.$extends({
        query: {
          async $allOperations({ args, query }) {
            const set = t.client.$queryRaw`SELECT set_config('app.tenant', ${tenant}, true)`;
            return (await t.client.$transaction([set, query(args)]))[1];
          },
        },
      });
    const together = barrier(4);
    const handle = async ({ tenant }) => {
      const client = forTenant(tenant);
      await together();
      await client.$executeRaw`INSERT INTO charges (reference, amount) VALUES (current_setting('app.tenant'), 1)`;
      if (tenant < 'c') decline();
    };
    await Promise.all([...'abcd'].map((tenant) => t.post(handle, { body: { tenant } })));
    expect(await t.references()).toEqual(['c', 'd']);
  });

  test('an extended client takes turns, and that wait does not count against maxWait', async () => {
    const client = t.client.$extends({});
    const { status } = await t.post(() => {
      const work = (reference) => async (inner) => (await sleep(30), create(inner, reference, 1));
      return Promise.all([...'ab'].map((each) => client.$transaction(work(each), { maxWait: 1 })));
    });
    expect([status, await t.references()]).toEqual([201, ['a', 'b']]);
  });

  test('a transaction that Prisma times out is undone alone', async () => {
    await t.post(async () => {
      const work = async (inner) => {
        await create(inner, 'a', 1);
        for (;;) await inner.charge.count();
      };
      await t.client.$transaction(work, { timeout: 50 }).catch(() => {});
      await t.db.insert('b');
    });
    expect(await t.references()).toEqual(['b']);
  });

  test("a step's Decimal comes back as a string", async () => {
    const { json } = await t.post(async () => {
      const rows = await t.idempotency.step('read', () => t.db.sql('SELECT 1.5 AS price'));
      return [typeof rows[0].price, rows[0].price];
    });
    expect(json).toEqual(['string', '1.5']);
  });

  test("one request's reads are still batched", async () => {
    const sent = [];
    const original = t.pool.query;
    t.pool.query = (query, ...rest) => (sent.push(query.text), original(query, ...rest));
    await t.post(() => Promise.all([...'abc'].map((each) => t.db.find(each))));
    t.pool.query = original;
    expect(sent).toHaveLength(1);
  });

  test('a request that a mutex wakes waits for the commit of the one before', async () => {
    const [mutex, slow] = [gate(), gate()];
    const handle = async ({ isFirst }) => {
      if (!isFirst) return mutex.pass().then(() => (sleep(50).then(slow.open), t.db.find('a')));
      await mutex.reached;
      await t.db.insert('a');
      mutex.open();
      await slow.pass();
    };
    const answers = await Promise.all(
      [true, false].map((isFirst) => t.post(handle, { body: { isFirst } })),
    );
    expect(answers[1].text).toContain('"reference":"a"');
  });
}
