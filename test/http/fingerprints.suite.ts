import { mkdtempSync, rmSync } from 'node:fs';
import { request as httpRequest } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { Body, Controller, Post, UploadedFiles, UseInterceptors } from '@nestjs/common';
import * as express from '@nestjs/platform-express';
import * as fastify from '@nestjs/platform-fastify';
import { Idempotent } from 'nestjs-idempotency-keys';
import { catchError, lastValueFrom, of } from 'rxjs';
import { multipart, newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';

const typed = (type, body) => ({ headers: { 'content-type': type }, body });
const form = (body) => typed('application/x-www-form-urlencoded', body);

export function fingerprintTests(base) {
  describe('fingerprints', () => {
    const isExpress = base.platform === 'express';
    const { AnyFilesInterceptor } = isExpress ? express : fastify;
    const folder = mkdtempSync(join(tmpdir(), 'uploads-'));
    afterAll(() => rmSync(folder, { recursive: true }));
    const mutating = { transform: (body) => Object.assign(body, { at: Math.random() }) };
    const enveloping = {
      intercept(context, next) {
        const response = context.switchToHttp().getResponse();
        const envelop = (error) => (response.status(error.getStatus()), of({ failed: true }));
        return next.handle().pipe(catchError(envelop));
      },
    };

    let callLater;
    const queueing = {
      intercept: (_, next) => ((callLater = () => lastValueFrom(next.handle())), of('queued')),
    };

    @Controller()
    class Uploads {
      @Post('queued')
      @Idempotent()
      @UseInterceptors(AnyFilesInterceptor(), queueing)
      queued() {
        return 'ran';
      }

      @Post('memory')
      @UseInterceptors(AnyFilesInterceptor())
      @Idempotent()
      memory(@UploadedFiles() files) {
        return { sizes: files.map((file) => file.size), run: Math.random() };
      }

      @Post('disk')
      @Idempotent()
      @UseInterceptors(AnyFilesInterceptor({ dest: folder }))
      disk(@UploadedFiles() files) {
        return this.memory(files);
      }

      @Post('small')
      @Idempotent()
      @UseInterceptors(enveloping, AnyFilesInterceptor({ limits: { fileSize: 5 } }))
      small() {}

      @Post('mutating')
      @Idempotent()
      mutating(@Body(mutating) body) {
        delete body.amount;
        return body;
      }
    }

    const t = useApp({
      ...base,
      controllers: [Uploads],
      setUp(app) {
        if (isExpress) return void app.useBodyParser('text').useBodyParser('raw');
        const server = app.getHttpAdapter().getInstance();
        server.addContentTypeParser(
          'application/octet-stream',
          { parseAs: 'buffer' },
          (_, body, done) => done(null, body),
        );
        server.addContentTypeParser('application/xml', (_request, _stream, done) => done(null));
      },
    });

    async function retry(first, second) {
      const key = newKey();
      expect((await t.post(first.path ?? '/run', { key, ...first })).status).toBe(201);
      return t.post(second.path ?? '/run', { key, ...second });
    }

    test.each([
      [
        'member order',
        { body: '{"a":1,"b":{"c":2,"d":3}}' },
        { body: '{"b":{"d":3,"c":2},"a":1}' },
      ],
      ['white space and CRLF', { body: '{"a":[1,2]}' }, { body: '{\r\n\t"a" : [ 1, 2 ]\r\n}\r\n' }],
      ['escapes', { body: '{"a":"é/"}' }, { body: '{"\\u0061":"\\u00e9\\/"}' }],
      ['the spelling of a number', { body: '{"a":100}' }, { body: '{"a":1.0e2}' }],
      ['a BOM', { body: '{"a":1}' }, { body: '\uFEFF{"a":1}' }],
      [
        'the spelling of the charset',
        { body: '{"a":"é"}' },
        typed('Application/JSON;charset="UTF-8"', '{"a":"é"}'),
      ],
      ['form order and encoding', form('a=x+y&b=2'), form('b=%32&a=x%20y')],
      ['text', typed('text/plain', 'é'), typed('text/plain; charset=UTF-8', 'é')],
      [
        'raw bytes',
        typed('application/octet-stream', Buffer.of(0, 255)),
        typed('application/octet-stream', Buffer.of(0, 255)),
      ],
      ['no body', {}, { headers: { 'content-length': 0 } }],
      ['query order and encoding', { path: '/run?a=x+y&b=2' }, { path: '/run?b=2&a=x%20y' }],
      ['path encoding', { path: '/orders/a~/pay' }, { path: '/orders/%61%7e/pay' }],
      [
        "the host name's case and port",
        { headers: { host: 'api.test' } },
        { headers: { host: 'API.test:8443' } },
      ],
      ...(isExpress
        ? [
            [
              'gzip',
              { body: '{"a":1}' },
              { body: gzipSync('{"a":1}'), headers: { 'content-encoding': 'gzip' } },
            ],
            ['an empty chunked body', {}, { headers: { 'transfer-encoding': 'chunked' } }],
          ]
        : []),
    ])('%s: the same request', async (_, first, second) => {
      expect(await retry(first, second)).toMatchObject({ status: 201, replayed: true });
    });

    test.each([
      ['another amount', { body: { amount: 1 } }, { body: { amount: 2 } }],
      ['array order', { body: { a: [1, 2] } }, { body: { a: [2, 1] } }],
      ['types', { body: { a: 1 } }, { body: { a: '1' } }],
      ['null and absent', { body: { a: null } }, { body: {} }],
      ['null and a number that overflows', { body: '{"a":null}' }, { body: '{"a":1e999}' }],
      ['a form value', form('a=1'), form('a=2')],
      ['line ends in text', typed('text/plain', 'a\n'), typed('text/plain', 'a\r\n')],
      [
        'invalid UTF-8',
        typed('application/octet-stream', Buffer.of(254)),
        typed('application/octet-stream', Buffer.of(255)),
      ],
      ['none and some', {}, { body: { a: 1 } }],
      ['a path parameter', { path: '/orders/1/pay' }, { path: '/orders/2/pay' }],
      ['the query', { path: '/run?a=1' }, { path: '/run?a=2' }],
      ['the order of a repeated query name', { path: '/run?a=1&a=2' }, { path: '/run?a=2&a=1' }],
      ['the host name', { headers: { host: 'a.test' } }, { headers: { host: 'b.test' } }],
    ])('%s: 422, and the record is untouched', async (_, first, second) => {
      const key = newKey();
      const original = await t.post(first.path ?? '/run', { key, ...first });
      const reused = await t.post(second.path ?? '/run', { key, ...second });
      expect([reused.status, reused.json.code]).toEqual([422, 'idempotency_key_reused']);
      expect(await t.post(first.path ?? '/run', { key, ...first })).toMatchObject({
        text: original.text,
        replayed: true,
      });
      expect(t.script.runs).toBe(1);
    });

    test('a pipe and a handler that change the body do not change the fingerprint', async () => {
      const request = { path: '/mutating', body: { amount: 1 } };
      expect((await retry(request, request)).replayed).toBe(true);
    });

    test.each(['/memory', '/disk'])(
      'uploads to %s: contents count, the boundary does not',
      async (path) => {
        const upload = async (fields, files) => ({ path, ...(await multipart(fields, files)) });
        const first = await upload({ a: '1' }, { x: 'one', y: 'two' });
        expect(
          (await retry(first, await upload({ a: '1' }, { y: 'two', x: 'one' }))).replayed,
        ).toBe(true);
        expect((await retry(first, await upload({ a: '1' }, { x: 'one', y: 'TWO' }))).status).toBe(
          422,
        );
        expect((await retry(first, await upload({ a: '2' }, { x: 'one', y: 'two' }))).status).toBe(
          422,
        );
      },
    );

    test('a slow upload holds neither its key nor a connection', async () => {
      const [key, { headers, body }] = [newKey(), await multipart({}, { x: 'content' })];
      const slow = httpRequest(`${t.url}/memory`, {
        method: 'POST',
        agent: false,
        headers: { ...headers, 'idempotency-key': key, 'x-client': 'alice' },
      });
      const slowAnswer = new Promise((resolve) =>
        slow.on('response', (response) => resolve(response.resume())),
      );
      await new Promise((resolve) => slow.write(body.subarray(0, -10), resolve));
      expect(await t.post('/memory', { key, headers, body })).toMatchObject({
        status: 201,
        replayed: false,
      });
      expect(await t.openTransactions()).toBe(0);
      slow.end(body.subarray(-10));
      expect((await slowAnswer).headers['idempotent-replayed']).toBe('true');
    });

    test("an interceptor's own answer to a refused upload is sent, and not stored", async () => {
      const [key, signal] = [newKey(), AbortSignal.timeout(10_000)];
      const upload = async (x) =>
        t.post('/small', { key, signal, ...(await multipart({}, { x })) });
      expect(await upload('too large')).toMatchObject({ status: 413, json: { failed: true } });
      expect(await upload('fits')).toMatchObject({ status: 201, replayed: false });
    });

    test('an upload that an interceptor has answered ends quietly if its chain goes on', async () => {
      const answer = await t.post('/queued', await multipart({}, { x: 'content' }));
      expect([answer.status, answer.text]).toEqual([201, 'queued']);
      expect(await callLater()).toBeUndefined();
    });

    test('a body that no parser has read is refused with 415', async () => {
      for (const request of [typed('application/xml', '<a/>'), await multipart({}, { x: 'one' })]) {
        const answer = await t.post('/run', request);
        expect([answer.status, answer.json.code]).toEqual([415, 'idempotency_body_unreadable']);
      }
      expect(t.script.runs).toBe(0);
    });

    test('a body nested past 100 levels is refused', async () => {
      const nested = (depth) => ({ body: '['.repeat(depth) + ']'.repeat(depth) });
      expect((await t.post('/run', nested(100))).status).toBe(201);
      for (const depth of [101, 40_000]) {
        const answer = await t.post('/run', nested(depth));
        expect([answer.status, answer.json.code]).toEqual([400, 'idempotency_body_too_deep']);
      }
    });
  });
}
