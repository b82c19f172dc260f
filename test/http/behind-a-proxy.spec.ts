import { once } from 'node:events';
import { connect } from 'node:net';
import { PLATFORMS } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { sleep, until } from '../support/waiting.js';

afterEach(closeApps);

const requestWith = (key) =>
  [
    'POST /run HTTP/1.1',
    'Host: internal',
    'X-Forwarded-Host: shop.example',
    'X-Client: a',
    `Idempotency-Key: ${key}`,
    'Content-Type: application/json',
    'Content-Length: 2',
    '',
    '{}',
  ].join('\r\n');

async function open({ url }) {
  const socket = connect(Number(new URL(url).port), '127.0.0.1');
  await once(socket, 'connect');
  return socket;
}

describe.each(PLATFORMS)('on %s, behind a proxy that is trusted by its address', (platform) => {
  test.each([
    ['a header', {}],
    ['a slow function', { clientId: () => sleep(20).then(() => 'a') }],
    ['its address', { clientId: (context) => context.getArgByIndex(0).ip }],
  ])('a client known by %s hangs up at once, and its retry is replayed', async (_, route) => {
    const t = await oneApp({
      platform,
      route,
      fastify: { trustProxy: 'loopback' },
      setUp: (app) => platform === 'express' && app.set('trust proxy', 'loopback'),
    });
    const request = requestWith(newKey());
    (await open(t)).end(request).resume();
    await until(async () => (await t.records()) === 1);

    const retry = await open(t);
    retry.write(request);
    const [answer] = await once(retry, 'data');
    retry.destroy();
    expect(String(answer)).toMatch(/^HTTP\/1.1 201 .*idempotent-replayed: true/is);
  });
});
