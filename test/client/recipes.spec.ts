import { ConflictException, HttpException } from '@nestjs/common';
import { pay } from '../../docs/snippets/client.js';
import { payWithKy } from '../../docs/snippets/other-clients.js';
import { PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';
import { FAULTS, useLossyProxy } from './lossy-proxy.js';

describe.each(PLATFORMS)('%s', (platform) => {
  const t = useApp({ platform, options: { waitMs: 0 } });
  const proxy = useLossyProxy(t);
  const statuses = () => proxy.tries.map(({ status }) => status);
  const ky = (json) => payWithKy(`${proxy.url}/run`, json, newKey());

  test.each([
    [undefined, { state: 'paid', payment: { id: 1 } }],
    [new HttpException('Declined', 402), { state: 'refused', status: 402 }],
    [new Error('broken'), { state: 'needs_review', key: 'pay-order-7' }],
  ])("the manual's example: %s gives %j", async (error, expected) => {
    t.script.handler = () => (error ? Promise.reject(error) : { id: 1 });
    expect(await pay(`${proxy.url}/run`, { id: '7', amount: 5 })).toEqual(expected);
    expect(t.script.runs).toBe(1);
  });

  test('ky charges once when the first answer is lost', async () => {
    proxy.faults.push(FAULTS.lose);
    const { id } = await ky({ amount: 5 });
    expect(statuses()).toEqual([201, 201]);
    expect(await t.sql('SELECT id, amount FROM charges')).toEqual([{ id, amount: 5 }]);
  });

  test('ky waits out a first try that is still running', async () => {
    const held = gate();
    t.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
    const paying = ky({ amount: 5 });
    await held.reached;
    proxy.cutAll();
    await until(() => statuses().includes(409));
    held.open();
    const { id } = await paying;
    expect(await t.sql('SELECT id FROM charges')).toEqual([{ id }]);
  });

  test.each([
    [new ConflictException(), [409]],
    [new Error('broken'), [500, 500]],
  ])('ky stops at a final answer: %s', async (error, expected) => {
    t.script.handler = () => Promise.reject(error);
    await expect(ky({})).rejects.toMatchObject({ name: 'HTTPError' });
    expect(statuses()).toEqual(expected);
  });
});
