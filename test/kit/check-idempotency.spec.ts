import { execFileSync } from 'node:child_process';
import { Body, Controller, HttpException, Post, Req, UseGuards } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Test } from '@nestjs/testing';
import { IdempotencyModule, Idempotent, webhook } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { DataSource } from 'typeorm';
import { checkPayments } from '../../docs/snippets/check-route.js';
import { logger, moduleOf, PLATFORMS } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { closeApps, oneApp, useApp } from '../support/suite.js';
import { until } from '../support/waiting.js';
import { check, problemsOf } from './checking.js';

const ALL = [
  'retries',
  'concurrent duplicates',
  'lost answer',
  'changed body',
  'second client',
  'failure before commit',
  'different keys',
];
const NOT_ASKED = {
  'interrupted steps': 'The request has no steps.',
  'unknown outcome': 'The request has no steps.',
  'abandoned steps': 'The request has no steps.',
  'racing keys': 'Set "race".',
};

afterEach(closeApps);

describe.each(PLATFORMS)('%s', (platform) => {
  const t = useApp({ platform });

  test('a right route passes, and works as before afterwards', async () => {
    expect(await check(t)).toEqual({ passed: ALL, skipped: NOT_ASKED });
    expect(t.outcomes.filter(({ type }) => type === 'failed')).toHaveLength(5);
    expect((await t.post('/run')).status).toBe(201);
    await until(async () => (await t.locks()) + (await t.openTransactions()) === 0);
  });

  test('a route with no decorator is caught', async () => {
    expect(await problemsOf(check(t, {}, '/plain'))).toEqual({
      retries: 'Three tries with one key changed the count by 3; one request changes it by 1.',
      'concurrent duplicates': expect.stringContaining('changed the count by 8'),
      'lost answer': expect.stringContaining('changed the count by 2'),
      'changed body': expect.stringContaining('not 422'),
      'failure before commit': expect.stringContaining('@Idempotent()'),
    });
  });

  test('a write through a second data source is caught', async () => {
    const second = new DataSource({ type: 'postgres', url: t.database.url, entities: [Charge] });
    await second.initialize();
    t.script.handler = () => second.getRepository(Charge).save({});
    expect(await problemsOf(check(t).finally(() => second.destroy()))).toEqual({
      'failure before commit': expect.stringMatching(/count by 2;.*second data source/),
      'different keys': expect.stringContaining('changed the count by 6'),
    });
  });

  test('the documented call works on a testing module that never listens', async () => {
    let count = 0;
    const signIn = (context) => {
      const request = context.switchToHttp().getRequest();
      return !!(request.user = { id: request.headers.authorization });
    };
    @Controller('payments')
    @UseGuards({ canActivate: signIn })
    class Payments {
      @Post() @Idempotent() create(@Body() body, @Req() request) {
        return { id: ++count, ...body, by: request.user.id };
      }
    }
    const module = await Test.createTestingModule({
      imports: [IdempotencyModule.forRoot({ store: new MemoryStore() })],
      controllers: [Payments],
    }).compile();
    const app = module.createNestApplication(
      ...(platform === 'fastify' ? [new FastifyAdapter()] : []),
    );
    expect(await checkPayments(app, { count: async () => count })).toEqual({
      passed: ALL.slice(0, -2),
      skipped: {
        ...NOT_ASKED,
        'failure before commit': 'This store rolls nothing back.',
        'different keys': 'This store rolls nothing back.',
      },
    });
    expect(app.getHttpServer().listening).toBe(false);
    await app.close();
  });
});

describe('other mistakes', () => {
  test.each([
    [{ clientId: 'everyone' }, 'second client', '"clientId"'],
    [{ fingerprint: () => null }, 'changed body', '"fingerprint"'],
    [{ key: () => crypto.randomUUID() }, 'retries', 'changed the count by 3'],
  ])('the route option %p is caught', async (route, name, words) => {
    expect((await problemsOf(check(await oneApp({ route }))))[name]).toContain(words);
  });
});

describe('kinds of routes', () => {
  const t = useApp({ options: { waitMs: 0 } });

  test('an outside call passes with deriveKey(), and only with it', async () => {
    const calls = new Set();
    const countEffects = () => calls.size;
    t.script.handler = ({ idempotency }) => void calls.add(idempotency.deriveKey('charge'));
    expect((await check(t, { countEffects })).passed).toEqual(ALL);
    t.script.handler = ({ run }) => void calls.add(run);
    expect(Object.keys(await problemsOf(check(t, { countEffects })))).toEqual(ALL.slice(-2));
  });

  test('a request that is always declined is refused, even if it changes the count', async () => {
    let attempts = 0;
    t.script.handler = () => (attempts++, Promise.reject(new HttpException('Declined', 402)));
    await expect(check(t, { countEffects: () => attempts })).rejects.toThrow(
      /must succeed.*got 402/,
    );
  });

  test("an outside call with the client's own key is caught", async () => {
    const calls = new Set();
    t.script.handler = ({ request }) => void calls.add(request.headers['idempotency-key']);
    expect(await problemsOf(check(t, { countEffects: () => calls.size }))).toEqual({
      'second client': expect.stringMatching(/changed the count by 1;.*deriveKey/),
    });
  });

  test('two effects, one of them late, and a run() inside the handler pass', async () => {
    t.script.handler = async ({ idempotency, charges, request }) => {
      const key = `inner-${request.headers['idempotency-key']}`;
      await idempotency.run({ clientId: request.user.id, key }, () => charges.save({}));
      idempotency.afterCommit(() =>
        charges.query('SELECT pg_sleep(0.05)').then(() => charges.save({})),
      );
    };
    expect((await check(t)).passed).toEqual(ALL);
  });

  test('a route with no decorator that happens to repeat nothing is caught', async () => {
    const seen = new Set();
    t.script.handler = ({ body }) => void seen.add(body.key);
    const request = (key) => ({ path: '/plain', body: { key } });
    const problems = await problemsOf(check(t, { request, countEffects: () => seen.size }));
    expect(problems.retries).toContain('was not replayed');
  });

  test('what cannot be checked is reported as skipped', async () => {
    const body = new URLSearchParams({ amount: '5' });
    const request = { path: '/run', headers: { 'x-client': 'alice' }, body };
    expect((await check(t, { request, otherClient: undefined })).skipped).toEqual({
      ...NOT_ASKED,
      'changed body': expect.stringContaining('"changedBody"'),
      'second client': expect.stringContaining('"otherClient"'),
    });
    const changedBody = new URLSearchParams({ amount: '6' });
    expect((await check(t, { request, changedBody })).passed).toEqual(ALL);
  });

  test('a webhook passes with its key in the body', async () => {
    const eventId = (context) => context.switchToHttp().getRequest().body.id;
    const { passed } = await check(await oneApp({ route: webhook({ provider: 'p', eventId }) }), {
      request: (key) => ({ path: '/run', body: { id: `evt_${key}` } }),
      skip: ['changed body', 'second client'],
    });
    expect(passed).toEqual([...ALL.slice(0, 3), ...ALL.slice(-2)]);
  });

  test('another header passes with keyHeader', async () => {
    const other = await oneApp({ route: { key: 'X-Key' } });
    expect((await check(other, { keyHeader: 'X-Key' })).passed).toEqual(ALL);
  });

  test.each([
    [{ request: { path: '/missing' } }, /must succeed.*got 404/],
    [{ countEffects: () => 0 }, /got 201 .* changed the count by 0/],
    [{ countEffects: () => '1' }, `"countEffects" must give a number, not '1'`],
    [{ countEffects: undefined }, 'needs "request" and "countEffects"'],
    [{ request: { path: 'run' } }, 'a path that begins with "/"'],
    [{ skip: ['retry'] }, '"skip" must be a list of some of: retries'],
    [{ race: {} }, '"race" must be an object with an "invariant" function'],
    [{ race: { invariant: () => true, requests: {} } }, 'unknown option "requests"'],
    [{ race: { invariant() {} } }, '"invariant" must give true or false, not undefined'],
    [{ race: { invariant: () => false } }, 'does not hold even before the race'],
    [{ race: { invariant: () => true, request: { path: '/missing' } } }, /proves nothing.*404/],
    [{ alongside: { path: '/missing' } }, /"alongside" must succeed.*got 404/],
    [{ otherclient: {} }, 'unknown option "otherclient"'],
    [{ otherClient: { headers: { 'x-client': '' } } }, 'whose request must succeed'],
  ])('a check that would prove nothing is refused: %j', async (options, message) => {
    await expect(check(t, options)).rejects.toThrow(message);
  });
});

test('an app without the module is refused', async () => {
  const app = await NestFactory.create(moduleOf({}), { logger });
  await expect(check({ app, charges: () => 0 })).rejects.toThrow('does not import');
  await expect(check({ app: app.getHttpServer(), charges: () => 0 })).rejects.toThrow('app itself');
  await app.close();
});

test('the entry point loads neither TypeORM nor a test framework', () => {
  const script = `
      const { prototype } = require('module'), load = prototype.require, asked = [];
      prototype.require = function (name) { asked.push(name); return load.call(this, name); };
      require('./dist/cjs/testing/index.js');
      console.log(JSON.stringify(asked));`;
  const asked = JSON.parse(execFileSync(process.execPath, ['-e', script], { stdio: 'pipe' }));
  expect(asked).toContain('@nestjs/core');
  expect(asked.filter((name) => /^(typeorm|pg|jest|@jest|@nestjs\/t)/.test(name))).toEqual([]);
});
