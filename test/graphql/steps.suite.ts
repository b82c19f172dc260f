import { HttpException } from '@nestjs/common';
import { Charge } from '../support/charge.entity.js';
import { codesOf } from './server.js';
import { Receipt } from './shop.js';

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
    const body = Object.assign(new Receipt(), { id: 7, createdAt: new Date(0) });
    await t.idempotency.settle(operation, () => ({ status: 200, body }));
    expect(await t.mutate('charge(amount: 502) { label createdAt }', { key: '502' })).toEqual({
      data: { charge: { label: 'Receipt 7', createdAt: '1970-01-01T00:00:00.000Z' } },
    });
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
