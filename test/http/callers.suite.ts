import { AsyncLocalStorage } from 'node:async_hooks';
import { hash } from 'node:crypto';
import { Controller, Post, UseGuards } from '@nestjs/common';
import { Idempotent, webhook } from 'nestjs-idempotency-keys';
import { guestOrUser } from '../../docs/snippets/client-ids.js';
import { logs } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { useApp } from '../support/suite.js';

const TENANT_HEADERS =
  'x-tenant-id x-tenant tenant-id x-org-id x-organization-id x-workspace-id x-account-id';
const DOCS = 'https://api.test/docs#keys';

const requestOf = (context) => context.switchToHttp().getRequest();
const header = (name, value) => ({ headers: { [name]: value } });
/** What the guard below adds to the request. */
const having = (members) => header('x-members', JSON.stringify(members));
const guard = {
  canActivate(context) {
    const request = requestOf(context);
    return !!Object.assign(request, JSON.parse(request.headers['x-members'] ?? '{}'));
  },
};

const signedIn = new AsyncLocalStorage();

const ROUTES = {
  default: {},
  consumer: { consumer: 'refresh' },
  constant: { clientId: 'public' },
  named: { clientId: () => 'alice' },
  ambient: { clientId: () => signedIn.getStore() },
  listed: { vary: ['X-Shop'] },
  custom: { fingerprint: () => 1 },
  'custom-listed': { fingerprint: () => 1, vary: ['x-shop'] },
  guests: { clientId: guestOrUser },
  hook: webhook({
    provider: 'chat',
    eventId: (context) => requestOf(context).body.id,
    isHandshake: (context) => 'challenge' in requestOf(context).body,
  }),
};

export function callerTests(base) {
  describe('whose answer it is', () => {
    let runs = 0;
    const controllerOf = (path, options) => {
      @Controller()
      @UseGuards(guard)
      class Route {
        @Post(path)
        @Idempotent(options)
        run() {
          return { run: ++runs };
        }
      }
      return Route;
    };
    const t = useApp({
      ...base,
      controllers: Object.entries(ROUTES).map(([path, options]) => controllerOf(path, options)),
      options: { encryption: false, docsUrl: DOCS },
      nest: { rawBody: true },
      setUp: (app) => app.use(({ headers }, _, next) => signedIn.run(headers['x-user'], next)),
    });

    /** What the second request gets. The first one must still replay after it. */
    async function second(path, one, other) {
      const key = newKey();
      const first = await t.post(`/${path}`, { key, ...one });
      const { status, replayed } = await t.post(`/${path}`, { key, ...other });
      expect(await t.post(`/${path}`, { key, ...one })).toMatchObject({
        status: 201,
        text: first.text,
        replayed: true,
      });
      return replayed ? 'a replay' : status;
    }

    test('requests that arrive together are each identified in their own async context', async () => {
      const key = newKey();
      const users = Array.from({ length: 20 }, (_, i) => `user-${i}`);
      const post = (user) => t.post('/ambient', { key, ...header('x-user', user) });
      const firsts = await Promise.all(users.map(post));
      expect(new Set(firsts.map(({ json }) => json.run)).size).toBe(users.length);
      for (const [i, user] of users.entries())
        expect(await post(user)).toMatchObject({ replayed: true, text: firsts[i].text });
    });

    test.each([
      ...TENANT_HEADERS.split(' ').map((name) => ['default', name, 422]),
      ['default', 'authorization', 'a replay'],
      ['default', 'cookie', 'a replay'],
      ...['consumer', 'constant'].flatMap((path) =>
        ['authorization', 'cookie', 'x-tenant'].map((name) => [path, name, 422]),
      ),
      ['named', 'x-tenant', 'a replay'],
      ['listed', 'x-shop', 422],
      ['listed', 'x-tenant', 'a replay'],
      ['custom', 'x-tenant', 'a replay'],
      ['custom-listed', 'x-shop', 422],
    ])('on the %s route, another %s gets %s', async (path, name, expected) => {
      expect(await second(path, header(name, 'a'), header(name, 'b'))).toBe(expected);
    });

    test("a caller with no cookie does not get the answer to someone's cookie", async () => {
      expect(await second('consumer', header('cookie', 'token=a'), {})).toBe(422);
    });

    test.each(['tenantId', 'tenant_id', 'tid', 'orgId', 'org_id'])(
      'user 1 of another %s gets 422',
      async (name) => {
        const of = (tenant) => having({ user: { id: 1, [name]: tenant } });
        expect(await second('default', of(7), of(8))).toBe(422);
        expect(await second('default', of(7), of('7'))).toBe('a replay');
      },
    );

    test.each([
      ['9007199254740992', '9007199254740993', 422],
      ['-12345678901234567890', '-12345678901234567891', 422],
      ['1.000000000000000001', '1.000000000000000002', 422],
      ['1.000000000000000001', '1', 422],
      ['1e999', '2e999', 422],
      ['1e-999', '2e-999', 422],
      ['[9007199254740992,9007199254740993]', '[9007199254740993,9007199254740992]', 422],
      ['["\\"\\\\",9007199254740992]', '["\\"\\\\",9007199254740993]', 422],
      ['12345678901234567890', '1.23456789012345678900E+19', 'a replay'],
      ['{"a":1e999,"b":",1e999"}', '{ "b": ",\\u0031e999", "a": 10e998 }', 'a replay'],
    ])('with rawBody, %s and then %s gets %s', async (one, other, expected) => {
      const [first, then] = [one, other].map((number) => ({ body: `{"n":${number}}` }));
      expect(await second('default', first, then)).toBe(expected);
    });

    test('a number of any length is compared', async () => {
      const of = (last) => ({ body: `[1${'0'.repeat(90_000)}${last}]` });
      expect(await second('default', of(1), of(2))).toBe(422);
    });

    // Records outlive a release. If one of these has to change, the old form must still match.
    test('the hashes are stored as they are pinned here', async () => {
      const plain = (path, body) =>
        hash('sha256', `["http","POST","127.0.0.1",["","${path}"],[],${body},[]]`);
      const stored = async (path, request, address = { clientId: 'alice' }) => {
        const key = newKey();
        await t.post(`/${path}`, { key, ...request });
        return (await t.idempotency.find({ ...address, key })).record.fingerprint.toString('hex');
      };
      expect(await stored('default', { body: '[0.30000000000000004,1.50000000000000000]' })).toBe(
        plain('default', '[0.30000000000000004,1.5]'),
      );
      const { headers } = having({ user: { id: 'alice', tid: 7 } });
      const request = { body: '[9007199254740993]', headers: { ...headers, 'x-tenant': 'a' } };
      const added = '{"body":["0.9007199254740993e16"],"headers.x-tenant":"a","user.tid":"7"}';
      expect(await stored('default', request)).toBe(
        hash('sha256', `["vary","${plain('default', '[9007199254740992]')}",${added}]`),
      );
    });

    test('a 422 tells the log and onOutcome, and not the client, when the key was first used', async () => {
      const key = newKey();
      await t.post('/default', { key, ...header('x-tenant', 'secret-a') });
      const refused = await t.post('/default', { key, ...header('x-tenant', 'secret-b') });
      const { createdAt } = (await t.idempotency.find({ clientId: 'alice', key })).record;
      const { type, firstUsedAt, error } = t.outcomes.at(-1);
      expect([type, +firstUsedAt]).toEqual(['mismatched', +createdAt]);
      expect(error.message).toMatch(/What may differ: method, .*body.*headers\.x-tenant/);
      for (const part of ['Route.run', 'alice', key, createdAt.toISOString(), error.message]) {
        expect(logs.join()).toContain(part);
      }
      expect(logs.join()).not.toContain('secret');
      expect(refused.text).not.toContain('first used');
    });

    test("a refusal links to docsUrl, and the app's own answer does not", async () => {
      const key = newKey();
      expect((await t.post('/default', { key })).headers.link).toBeUndefined();
      for (const request of [{ key: null }, { key, body: { a: 1 } }, { client: null }]) {
        const { json, headers } = await t.post('/default', request);
        expect([json.type, headers.link, headers['content-type']]).toEqual([
          DOCS,
          `<${DOCS}>; rel="describedby"`,
          'application/problem+json; charset=utf-8',
        ]);
      }
    });

    test("the manual's route for guests and users keeps them apart, and survives a sign-in", async () => {
      const as = (visitor) => ({ client: null, ...having(visitor) });
      const [guest, user] = [{ guestId: '1' }, { user: { id: '1' } }];
      expect(await second('guests', as(guest), as({ guestId: '2' }))).toBe(201);
      expect(await second('guests', as(guest), as(user))).toBe(201);
      expect(await second('guests', as(user), as({ user: { id: '2' } }))).toBe(201);
      expect(await second('guests', as(guest), as({ ...guest, ...user }))).toBe('a replay');
      expect((await t.post('/guests', as({}))).json.code).toBe('idempotency_client_missing');
    });

    test("a webhook's handshake runs each time, and an event still needs its id", async () => {
      const deliver = (body) => t.post('/hook', { body, key: null, client: null });
      for (const body of [{ challenge: 'a' }, { challenge: 'a' }]) {
        expect(await deliver(body)).toMatchObject({ status: 201, replayed: false });
      }
      expect((await deliver({})).json.code).toBe('idempotency_key_missing');
      const id = newKey();
      expect(await second('hook', { body: { id } }, { body: { id, attempt: 2 } })).toBe('a replay');
    });
  });
}
