import { once } from 'node:events';
import { connect } from 'node:net';
import { UseInterceptors } from '@nestjs/common';
import { AnyFilesInterceptor } from '@nestjs/platform-express';
import { PLATFORMS } from '../support/app.js';
import { multipart, newKey } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';
import { sleep, until } from '../support/waiting.js';

afterEach(closeApps);

const requestWith = (key, type = 'application/json', body = '{}') =>
  [
    'POST /run HTTP/1.1',
    'Host: internal',
    'X-Forwarded-Host: shop.example',
    'X-Client: a',
    `Idempotency-Key: ${key}`,
    `Content-Type: ${type}`,
    `Content-Length: ${body.length}`,
    '',
    body,
  ].join('\r\n');

async function open({ url }) {
  const socket = connect(Number(new URL(url).port), '127.0.0.1');
  await once(socket, 'connect');
  return socket;
}

async function expectReplay(t, request) {
  await until(async () => (await t.records()) === 1);
  const retry = await open(t);
  retry.write(request);
  const [answer] = await once(retry, 'data');
  retry.destroy();
  expect(String(answer)).toMatch(/^HTTP\/1.1 201 .*idempotent-replayed: true/is);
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
    await expectReplay(t, request);
  });
});

test('a client hangs up once its upload is read, and its retry is replayed', async () => {
  const intercept = async (context, next) => {
    if (t.script.runs === 0) {
      const closed = once(context.getArgByIndex(0).socket, 'close');
      first.destroy();
      await closed;
    }
    return next.handle();
  };
  const t = await oneApp({
    decorators: [UseInterceptors(AnyFilesInterceptor(), { intercept })],
    setUp: (app) => app.set('trust proxy', 'loopback'),
  });
  const { headers, body } = await multipart({}, { receipt: 'paid' });
  const request = requestWith(newKey(), headers['content-type'], String(body));
  const first = await open(t);
  first.write(request);
  await expectReplay(t, request);
});
