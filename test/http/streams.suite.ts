import { readFileSync } from 'node:fs';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { StreamableFile } from '@nestjs/common';
import { map, timer } from 'rxjs';
import { logs } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';
import { gate, sleep, until } from '../support/waiting.js';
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
        'a buffer that the route overwrites after end()',
        '/res',
        ({ response }) => {
          const [raw, scratch] = [rawOf(response.hijack?.() ?? response), Buffer.from('ab')];
          setTimeout(() => (raw.end(scratch), scratch.fill(0)), 10);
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

    // Express turns bytes that a handler returns into JSON.
    if (!isExpress) {
      test.each([Uint8Array, Buffer])(
        'a returned array of bytes (%#) may be used again',
        async (Bytes) => {
          const [key, scratch] = [newKey(), Bytes.from([97, 98])];
          t.script.handler = () => (setImmediate(() => scratch.fill(0)), scratch);
          const answers = [await t.post('/run', { key }), await t.post('/run', { key })];
          expect(answers.map(({ text }) => text)).toEqual(['ab', 'ab']);
        },
      );
    }

    const begin = {
      write: (raw) => raw.write('first,'),
      writeHead: (raw) => raw.writeHead(201),
      flushHeaders: (raw) => raw.flushHeaders(),
    };

    test.each(Object.keys(begin))(
      'after %s, another success status changes nothing',
      async (how) => {
        t.script.handler = ({ response }) => {
          begin[how](rawOf(response));
          response.status(200);
          // Fastify would answer by itself for a handler that returns with 200 and no head.
          setTimeout(() => rawOf(response).end('second'), 10);
        };
        const key = newKey();
        const expected = { status: 201, text: how === 'write' ? 'first,second' : 'second' };
        expect(await t.post('/res', { key })).toMatchObject(expected);
        expect(await t.post('/res', { key })).toMatchObject({ ...expected, replayed: true });
      },
    );

    test('a returned stream stays whole when the status changes on the way', async () => {
      t.script.handler = async function* ({ response }) {
        yield 'first,';
        response.status(202);
        yield 'second';
      };
      expect(await t.post('/passthrough')).toMatchObject({ status: 201, text: 'first,second' });
    });

    test('an error that has begun does not become a success', async () => {
      t.script.handler = ({ response }) => {
        rawOf(response.status(502)).write('first,');
        rawOf(response.status(200)).end('second');
      };
      expect(await t.post('/res')).toMatchObject({ status: 502, text: 'first,second' });
    });

    test.each([
      [201, (response) => rawOf(response.status(500)).end('failed')],
      [201, (response) => rawOf(response).writeHead(500).end('failed')],
      [201, (response) => response.status(500).send('failed')],
      [500, (response) => response.status(500).send('failed')],
    ])('an error replaces a half-written %i: %p', async (status, fail) => {
      t.script.handler = ({ response }) => {
        rawOf(response.status(status)).write('half');
        fail(response);
      };
      expect(await t.post('/res')).toMatchObject({ status: 500, text: 'failed' });
    });

    test.each([
      ['a second body', '/res', ({ response }) => (rawOf(response).write('a'), response.send('b'))],
      [
        'a result after a write',
        '/passthrough',
        ({ response }) => (rawOf(response).write('a'), 'b'),
      ],
      [
        'a body short of its Content-Length',
        '/res',
        ({ response }) => rawOf(response).writeHead(201, { 'content-length': 9 }).end('a'),
      ],
      [
        'a file short of its length',
        '/run',
        () => new StreamableFile(Readable.from(['a']), { length: 9 }),
      ],
    ])('%s is no success', async (_, path, handler) => {
      t.script.handler = (tools) => {
        const result = handler(tools);
        return path === '/res' ? undefined : result;
      };
      const { status, json } = await t.post(path);
      expect([status, json.code]).toEqual([500, 'idempotency_transaction_failed']);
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
