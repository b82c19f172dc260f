import { logs } from '../support/app.js';
import { gate } from '../support/waiting.js';
import { codesOf } from './server.js';

export function describeKeys(t) {
  const CHARGE = 'charge(amount: 5) { id }';
  const withKey = (key, amount = 5) => `charge(amount: ${amount}, idempotencyKey: "${key}") { id }`;

  test('the argument and the header name the same record, and the argument wins', async () => {
    const first = await t.mutate(withKey('a'), { key: 'other' });
    expect(first).toEqual({ data: { charge: { id: expect.any(Number) } } });
    expect(await t.mutate(withKey('a'))).toEqual(first);
    expect(await t.mutate(CHARGE, { key: 'a' })).toEqual(first);
    expect(await t.charges()).toBe(1);
    expect(t.outcomes).toMatchObject(
      ['executed', 'replayed', 'replayed'].map((type) => ({
        type,
        source: 'graphql',
        operation: 'ShopResolver.charge',
      })),
    );
  });

  test('duplicates that arrive together run once', async () => {
    const answers = await Promise.all([1, 2, 3, 4].map(() => t.mutate(withKey('a'))));
    expect(new Set(answers.map(({ data }) => data.charge.id)).size).toBe(1);
    expect(t.script.calls).toBe(1);
  });

  test('the write and the record become visible together', async () => {
    const held = gate();
    t.script.run = async (receipt) => (await held.pass(), receipt);
    const answer = t.mutate(withKey('a'));
    await held.reached;
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
    held.open();
    await answer;
    expect([await t.charges(), await t.records()]).toEqual([1, 1]);
  });

  test('a guard names the client, and guards a replay too', async () => {
    const ids = [];
    for (const client of ['alice', 'bob']) {
      ids.push((await t.mutate(withKey('a'), { client })).data.charge.id);
    }
    expect(ids[0]).not.toBe(ids[1]);
    await t.sql(`UPDATE idempotency_keys SET client_id = 'blocked' WHERE client_id = 'bob'`);
    const refused = await t.mutate(withKey('a'), { client: 'blocked' });
    expect(refused).toMatchObject({
      data: { charge: null },
      errors: [{ message: 'Forbidden resource' }],
    });
  });

  test('how the arguments are written, the alias and the selection do not matter', async () => {
    const first = await t.mutate('charge(amount: 5, card: { number: "42", year: 2030 }) { id }', {
      key: 'a',
    });
    const retry = await t.mutate(
      'mutation Pay($c: Card, $n: Int!) { paid: charge(card: $c, amount: $n) { id amount } }',
      { key: 'a', variables: { n: 5, c: { number: '42' } } },
    );
    expect(retry).toEqual({ data: { paid: { id: first.data.charge.id, amount: 5 } } });
  });

  test('an argument whose class hides its value is compared too', async () => {
    const pay = (limit) =>
      t.mutate(`charge(amount: 5, card: { number: "42", limits: ["${limit}"] }) { id }`, {
        key: 'a',
      });
    const first = await pay('1.50');
    expect(await pay('1.5')).toEqual({ data: first.data });
    expect(codesOf(await pay('2.50'))).toEqual(['idempotency_key_reused']);
  });

  test.each([
    ['other arguments', withKey('a', 6), {}, 'idempotency_key_reused', 422],
    ['no key', CHARGE, {}, 'idempotency_key_missing', 400],
    ['an empty key', withKey(''), { key: 'b' }, 'idempotency_key_invalid', 400],
    ['a long key', withKey('k'.repeat(250)), {}, 'idempotency_key_invalid', 400],
    ['a NUL in the key', withKey('\\u0000'), {}, 'idempotency_key_invalid', 400],
    ['no client', withKey('b'), { client: null }, 'idempotency_client_missing', 500],
  ])('%s is a field error with a code', async (_, fields, request, code, status) => {
    await t.mutate(withKey('a'));
    const answer = await t.mutate(fields, request);
    expect(answer).toMatchObject({
      data: { charge: null },
      errors: [{ path: ['charge'], extensions: { code, status, retryable: false } }],
    });
    expect(t.script.calls).toBe(1);
    // The reason for a 5xx goes to the log and not to the client. Of the 4xx, only a 422 is logged.
    expect(JSON.stringify(answer)).not.toContain('request.user');
    expect(logs).toHaveLength(status === 500 || status === 422 ? 1 : 0);
  });

  test.each(['host', 'x-tenant-id'])('a retry with another %s is refused', async (name) => {
    const from = (value) =>
      t.mutate('charge(amount: 5, idempotencyKey: "k") { id }', { headers: { [name]: value } });
    const first = await from('a.test');
    expect(codesOf(await from('b.test'))).toEqual(['idempotency_key_reused']);
    expect([await from('a.test'), t.script.calls]).toEqual([first, 1]);
  });

  describe('two aliases of one mutation', () => {
    const [A, B] = ['a', 'b'].map((alias) => `${alias}: ${CHARGE}`);

    test('under one header, each runs once, wherever it stands', async () => {
      const first = await t.mutate(`${A} ${B}`, { key: 'k' });
      expect(first.data.a.id).not.toBe(first.data.b.id);
      const spread = `mutation { ...B ... on Mutation { ${A} } } fragment B on Mutation { ${B} }`;
      expect(await t.mutate(spread, { key: 'k' })).toEqual(first);
      const skipped = await t.mutate(`a: charge(amount: 5) @skip(if: true) { id } ${B}`, {
        key: 'k',
      });
      expect(skipped).toEqual({ data: { b: first.data.b } });
      expect(await t.charges()).toBe(2);
    });

    test("one that is sent again alone does not get the other's result", async () => {
      await t.mutate(`${A} ${B}`, { key: 'k' });
      expect(codesOf(await t.mutate(B, { key: 'k' }))).toEqual(['idempotency_key_reused']);
    });

    test('under one argument, they are one call', async () => {
      const answer = await t.mutate(`a: ${withKey('k')} b: ${withKey('k')} c: ${withKey('k', 6)}`);
      expect(answer.data).toEqual({ a: answer.data.b, b: { id: expect.any(Number) }, c: null });
      expect(codesOf(answer)).toEqual(['idempotency_key_reused']);
      expect(await t.charges()).toBe(1);
    });

    test('under two arguments, either can be sent again alone', async () => {
      const { data } = await t.mutate(`a: ${withKey('x')} b: ${withKey('y')}`);
      expect(await t.mutate(withKey('y'))).toEqual({ data: { charge: data.b } });
      expect(await t.charges()).toBe(2);
    });
  });

  test.each([
    ['throws', (error) => Promise.reject(error)],
    ['returns an error', (error) => error],
  ])('when the second of two fields %s, a retry runs only that one', async (_, fail) => {
    const fields = `${CHARGE} attempt(amount: 7) { ... on Receipt { amount } }`;
    t.script.run = (receipt) => (receipt.amount === 7 ? fail(new Error('Declined')) : receipt);
    const first = await t.mutate(fields, { key: 'k' });
    expect(first.errors).toMatchObject([{ message: 'Declined', path: ['attempt'] }]);
    expect([await t.charges(), await t.records()]).toEqual([1, 1]);

    t.script.run = undefined;
    const retry = await t.mutate(fields, { key: 'k' });
    expect(retry).toEqual({ data: { charge: first.data.charge, attempt: { amount: 7 } } });
    expect([t.script.calls, await t.charges()]).toEqual([3, 2]);
  });

  describe('a batch', () => {
    const batch = async (fields, key = null) => {
      const body = fields.map((field) => ({ query: `mutation { ${field} }` }));
      return (await t.post('/graphql', { body, key })).json;
    };

    test('runs each key once, however the retries are batched', async () => {
      const [x, y, again] = await batch([withKey('x'), withKey('y'), withKey('x')]);
      expect(again).toEqual(x);
      expect(await batch([withKey('y'), withKey('x')])).toEqual([y, x]);
      expect(await t.mutate(withKey('y'))).toEqual(y);
      expect(await t.charges()).toBe(2);
    });

    test('cannot share a header', async () => {
      const answers = await batch([CHARGE, CHARGE], 'k');
      expect(answers.flatMap(codesOf)).toEqual(Array(2).fill('idempotency_key_invalid'));
      expect(answers[0].errors[0].message).toContain('idempotencyKey argument');
      expect(await batch([CHARGE], 'k')).toMatchObject([{ data: { charge: {} } }]);
      expect(await t.charges()).toBe(1);
    });

    test('shares a DataLoader, through which each mutation reads its own write', async () => {
      // Two mutations that ran side by side would be woken together, and load in one query.
      let tick;
      t.script.run = async (receipt, { charges }) => {
        await (tick ??= new Promise((resolve) => setTimeout(resolve, 50)));
        return Object.assign(receipt, { amount: (await charges.load(receipt.id)).amount });
      };
      const answers = await batch([withKey('x', 1), withKey('y', 2)]);
      expect(answers.flatMap((answer) => answer.errors ?? [])).toEqual([]);
      expect(await t.charges()).toBe(2);
    });
  });

  test('the decorator on the class leaves a query alone', async () => {
    const { json } = await t.post('/graphql', { body: { query: '{ ping }' }, key: null });
    expect(json).toEqual({ data: { ping: 'pong' } });
    expect(t.outcomes).toEqual([]);
  });
}
