import { readFileSync } from 'node:fs';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { StreamableFile } from '@nestjs/common';
import { map, timer } from 'rxjs';
import { logs } from '../../support/app.js';
import { newKey } from '../../support/http-client.js';
import { useApp } from '../../support/suite.js';
import { gate, sleep, until } from '../../support/waiting.js';
import { compress } from './compress.js';

export function streamTests(base) {
  describe('streamed answers', () => {
    const isExpress = base.platform === 'express';
    const rawOf = (response) => response.raw ?? response;
    const t = useApp({ ...base, setUp: compress });

    const streamed = [
      ['an Observable', '/run', () => timer(30).pipe(map(() => 'ab'))],
      ['a StreamableFile', '/run', () => new StreamableFile(Readable.from(slowly('a', 'b')))],
      ['a stream', '/run', () => Readable.from(slowly('a', 'b'))],
      ['a Response', '/run', () => new Response('ab', { status: 201 })],
      ['@Res() send', '/res', ({ response }) => response.send('ab')],
      [
        '@Res() pipe',
        '/res',
        ({ response }) =>
          pipeline(
            slowly('a'),
            async function* (rest) {
              yield* rest;
              yield 'b';
            },
            rawOf(response),
            { end: false },
          ).then(() => void rawOf(response).end()),
      ],
      [
        '@Res() writeHead and write',
        '/res',
        async ({ response }) => {
          rawOf(response).writeHead(201, { 'x-mine': '1' }).write('61', 'hex');
          await sleep(10);
          rawOf(response).end(Buffer.from('b'));
        },
      ],
      [
        '@Res() pipeline',
        '/res',
        ({ response }) => pipeline(Readable.from(slowly('a', 'b')), rawOf(response)),
      ],
      isExpress
        ? [
            '@Res() from a callback',
            '/res',
            ({ response }) => void Readable.from(slowly('a', 'b')).pipe(response),
          ]
        : [
            'a hijacked reply',
            '/res',
            ({ response }) => void Readable.from(slowly('a', 'b')).pipe(response.hijack().raw),
          ],
    ];

    test.each(streamed)('%s replays exactly', async (_, path, handler) => {
      t.script.handler = handler;
      const key = newKey();
      expect(await t.post(path, { key })).toMatchObject({
        status: 201,
        text: 'ab',
        replayed: false,
      });
      expect(await t.post(path, { key })).toMatchObject({
        status: 201,
        text: 'ab',
        replayed: true,
      });
      expect([t.script.runs, logs]).toEqual([1, []]);
    });

    async function retryAfterHangUp(path, handler) {
      const [held, key, hangUp] = [gate(), newKey(), new AbortController()];
      t.script.handler = (tools) => held.pass().then(() => handler(tools));
      const first = t.post(path, { key, signal: hangUp.signal }).catch(() => {});
      await held.reached;
      hangUp.abort();
      await first.then(() => sleep(50));
      held.open();
      await until(() => t.outcomes.length);
      return t.post(path, { key });
    }

    test.each(streamed)('%s is stored after the client has hung up', async (_, path, handler) => {
      expect(await retryAfterHangUp(path, handler)).toMatchObject({ text: 'ab', replayed: true });
    });

    if (isExpress) {
      test('res.download() is stored after the client has hung up', async () => {
        const retry = await retryAfterHangUp('/res', ({ response }) =>
          response.download('LICENSE'),
        );
        expect(retry).toMatchObject({ bytes: readFileSync('LICENSE'), replayed: true });
      });
    }
  });
}

async function* slowly(...chunks) {
  for (const chunk of chunks) yield await sleep(15, chunk);
}
