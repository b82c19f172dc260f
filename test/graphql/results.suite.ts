import { Decimal } from 'decimal.js';
import { Invoice } from '../format/invoice.entity.js';
import { Charge } from '../support/charge.entity.js';
import { Money, Receipt, Row } from './shop.js';

export function describeResults(t) {
  const charge = (selection) =>
    t.mutate(`charge(amount: 5, card: { number: "4242-secret" }) { ${selection} }`, { key: 'k' });

  test('dates, bigints, scalars, getters and field resolvers work on a replay', async () => {
    const selection = 'id createdAt serial fee label year storedAmount';
    const first = await charge(selection);
    const { id, createdAt } = first.data.charge;
    expect(first).toEqual({
      data: {
        charge: {
          id,
          createdAt: expect.stringMatching(/^\d{4}-.*Z$/),
          serial: '1180591620717411303424',
          fee: '0.29',
          label: `Receipt ${id}`,
          year: new Date(createdAt).getUTCFullYear(),
          storedAmount: 5,
        },
      },
    });
    expect(await charge(selection)).toEqual(first);
    expect(t.script.calls).toBe(1);
  });

  test.each([
    [5, { __typename: 'Receipt', fee: '0.29' }],
    [500, { __typename: 'Decline', reason: 'Too much' }],
  ])('a union resolves by class on a replay (%d)', async (amount, attempt) => {
    const fields = `attempt(amount: ${amount}) {
      __typename ... on Receipt { fee } ... on Decline { reason } }`;
    expect(await t.mutate(fields, { key: 'k' })).toEqual({ data: { attempt } });
    expect(await t.mutate(fields, { key: 'k' })).toEqual({ data: { attempt } });
    expect(t.outcomes.map(({ type }) => type)).toEqual(['executed', 'replayed']);
  });

  test('an excluded field is neither stored nor returned', async () => {
    const errors = [{ message: expect.stringContaining('"cardNumber" is marked @Exclude()') }];
    const expected = { data: { charge: { cardNumber: null } }, errors };
    expect(await charge('cardNumber')).toMatchObject(expected);
    expect(await charge('cardNumber')).toMatchObject(expected);
    const [{ body }] = await t.sql('SELECT body FROM idempotency_keys');
    expect(body.toString()).toContain('amount');
    expect(body.toString()).not.toContain('secret');
  });

  test('a DataLoader reads the uncommitted row, and a field resolver the current one', async () => {
    t.script.run = async (receipt, { charges }) => {
      const parent = charges.load(receipt.id).then((row) => ({ amount: row.amount + 1 }));
      return Object.assign(receipt, { parent });
    };
    const selection = 'storedAmount parent { amount }';
    expect((await charge(selection)).data.charge).toEqual({
      storedAmount: 5,
      parent: { amount: 6 },
    });
    await t.sql('UPDATE charges SET amount = 9');
    expect((await charge(selection)).data.charge).toEqual({
      storedAmount: 9,
      parent: { amount: 6 },
    });
  });

  test('a result may refer to itself', async () => {
    t.script.run = (receipt) => Object.assign(receipt, { parent: receipt });
    await charge('id');
    const { data } = await charge('id parent { parent { id } }');
    expect(data.charge.parent.parent.id).toBe(data.charge.id);
  });

  test('an entity keeps its class', async () => {
    t.script.run = ({ id }) => t.dataSource.manager.findOneBy(Charge, { id });
    const expected = { data: { charge: { className: 'Charge' } } };
    expect([await charge('className'), await charge('className')]).toEqual([expected, expected]);
  });

  test.each([null, undefined])('%s is a result', async (result) => {
    t.script.run = () => result;
    const expected = { data: { charge: null } };
    expect([await charge('id'), await charge('id')]).toEqual([expected, expected]);
    expect(t.script.calls).toBe(1);
  });

  class Unknown {
    get id() {
      return 1;
    }
  }
  test.each([
    [{ parent: new Unknown() }, 'an instance of Unknown at parent'],
    [{ hidden: [new Money(1)] }, 'an instance of Money at hidden[0]'],
    [{ amount: () => 5 }, 'a function at amount'],
  ])('what no replay could have is undone, and named (%#)', async (members, message) => {
    t.script.run = (receipt) => Object.assign(receipt, members);
    expect((await charge('id')).errors[0].message).toContain(message);
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  });

  test('an unknown class is plain data, except where a union would ask for it', async () => {
    t.script.run = () => new Row();
    expect(await charge('id')).toEqual({ data: { charge: { id: 1 } } });
    const { errors } = await t.mutate('attempt(amount: 5) { __typename }', { key: 'k' });
    expect(errors[0].message).toMatch(/"attempt".* Row\. .*@ObjectType\(\)/);
    expect(await t.charges()).toBe(1);
  });

  test('an unknown class that names its own type can be a member of a union', async () => {
    class ErrorResult {
      reason = 'No funds';
    }
    class FundsError extends ErrorResult {
      __typename = 'Decline';
    }
    t.script.run = () => new FundsError();
    const send = () => t.mutate('attempt(amount: 5) { ... on Decline { reason } }', { key: 'k' });
    const expected = { data: { attempt: { reason: 'No funds' } } };
    expect([await send(), await send(), t.script.calls]).toEqual([expected, expected, 1]);
  });

  test("an entity's getter that throws is not called, even as its own property", async () => {
    t.script.run = () => Invoice.loaded({ id: 1 });
    const expected = { data: { charge: { id: 1 } } };
    expect([await charge('id'), await charge('id')]).toEqual([expected, expected]);
  });

  test.each([
    ['a column with a transformer', () => Invoice.loaded({ total: new Decimal('0.10') })],
    ['a property of that class', () => Object.assign(new Receipt(), { total: new Decimal(0.1) })],
  ])('a decimal typed String reaches its field resolver as a decimal: %s', async (_, result) => {
    t.script.run = result;
    const expected = { data: { charge: { total: '0.1', tripled: '0.30' } } };
    expect([await charge('total tripled'), await charge('total tripled')]).toEqual([
      expected,
      expected,
    ]);
  });
}
