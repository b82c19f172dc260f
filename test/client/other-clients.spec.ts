import { ConflictException } from '@nestjs/common';
import Stripe from 'stripe';
import { payWithKy } from '../../docs/snippets/other-clients.js';
import { PLATFORMS } from '../support/app.js';
import { useApp } from '../support/suite.js';
import { gate, until } from '../support/waiting.js';
import { FAULTS, useLossyProxy } from './lossy-proxy.js';

describe.each(PLATFORMS)('%s', (platform) => {
  const t = useApp({ platform, options: { waitMs: 0 } });
  const proxy = useLossyProxy(t);
  const statuses = () => proxy.tries.map(({ status }) => status);

  const stripe = (params, options?) =>
    new Stripe('unused', {
      host: '127.0.0.1',
      port: proxy.port,
      protocol: 'http',
      maxNetworkRetries: 5,
      telemetry: false,
    }).rawRequest('POST', '/run', params, options);
  const ky = (json) => payWithKy(`${proxy.url}/run`, json);

  describe.each([
    ['stripe', stripe],
    ['ky', ky],
  ])('%s', (_, pay) => {
    test('charges once when the first answer is lost', async () => {
      proxy.faults.push(FAULTS.lose);
      const { id } = await pay({ amount: 5 });
      expect(statuses()).toEqual([201, 201]);
      expect(await t.sql('SELECT id, amount FROM charges')).toEqual([{ id, amount: 5 }]);
    });

    test('waits out a first try that is still running', async () => {
      const held = gate();
      t.script.handler = ({ charges }) => held.pass().then(() => charges.save({}));
      const paying = pay({ amount: 5 });
      await held.reached;
      proxy.cutAll();
      await until(() => statuses().includes(409));
      held.open();
      const { id } = await paying;
      expect(await t.sql('SELECT id FROM charges')).toEqual([{ id }]);
    });
  });

  test('stripe takes a refusal for an error', async () => {
    await stripe({ amount: 5 }, { idempotencyKey: 'k' });
    const reused = stripe({ amount: 6 }, { idempotencyKey: 'k' });
    await expect(reused).rejects.toMatchObject({ statusCode: 422 });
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
