import { HttpException } from '@nestjs/common';
import { Charge } from '../support/charge.entity.js';
import { codesOf } from './server.js';

export function describeSteps(t) {
  test('a mutation that was undone keeps its failure, and a settled one gets its result', async () => {
    const ran = [];
    t.script.instead = async (amount) => {
      await t.idempotency.step('row', () => void ran.push('row'), { undo: () => ran.push('undo') });
      throw new HttpException('Refused', amount);
    };
    const charge = (amount) => t.mutate(`charge(amount: ${amount}) { id }`, { key: `${amount}` });
    expect([await charge(402), await charge(402)]).toMatchObject(
      Array(2).fill({ errors: [{ message: 'Refused' }] }),
    );
    expect(ran).toEqual(['row', 'undo']);

    await charge(502);
    const [operation] = await t.idempotency.unfinished();
    await t.idempotency.settle(operation, () => ({ status: 200, body: { id: 7 } }));
    expect(await charge(502)).toEqual({ data: { charge: { id: 7 } } });
  });

  test('a retry resumes after the last step, and each field has steps of its own', async () => {
    const keys = [];
    let isDown = true;
    t.script.instead = async (amount) => {
      const { idempotency, dataSource } = t;
      const row = await idempotency.step('row', () => dataSource.manager.save(Charge, { amount }));
      await idempotency.step('call', ({ key }) => {
        keys.push(key);
        if (isDown && amount === 2) throw new Error('The processor is down');
      });
      return row;
    };
    const fields = (amount) => `a: charge(amount: 1) { id } b: charge(amount: ${amount}) { id }`;
    const first = await t.mutate(fields(2), { key: 'steps' });
    expect(first.errors).toMatchObject([{ path: ['b'], message: 'The processor is down' }]);
    expect(await t.charges()).toBe(2);
    expect(await t.idempotency.unfinished({ olderThanMs: 0 })).toMatchObject([
      { clientId: 'alice', key: '["steps","charge","2"]', route: 'ShopResolver.charge' },
    ]);
    expect(codesOf(await t.mutate(fields(3), { key: 'steps' }))).toEqual([
      'idempotency_key_reused',
    ]);

    isDown = false;
    const retry = await t.mutate(fields(2), { key: 'steps' });
    expect(retry).toEqual({ data: { a: first.data.a, b: { id: first.data.a.id + 1 } } });
    expect(await t.charges()).toBe(2);
    expect(keys).toEqual([keys[0], keys[1], keys[1]]);
    expect(keys[0]).not.toBe(keys[1]);
    expect(await t.idempotency.unfinished({ olderThanMs: 0 })).toEqual([]);
  });
}
