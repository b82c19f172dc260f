import { Controller, Post, UseInterceptors } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { moduleOf, startApp } from '../support/app.js';
import { createDatabase } from '../support/database.js';
import { newKey, send } from '../support/http-client.js';
import { closeApps, oneApp } from '../support/suite.js';

afterEach(closeApps);
const requestOf = (context) => context.switchToHttp().getRequest();
const rows = (t) => t.sql('SELECT client_id, key FROM idempotency_keys ORDER BY created_at');

test('clientId defaults to user.id, else user.sub, and takes nothing that could be shared', async () => {
  let user;
  const t = await oneApp({
    setUp: (app) => app.use((request, _, next) => ((request.user = user), next())),
  });
  const statuses = [];
  for (user of [
    { id: 0, sub: 'a' },
    { sub: 'a' },
    { id: { tenant: 1 } },
    { id: '' },
    { id: NaN },
    {},
  ]) {
    statuses.push((await t.post('/run', { key: 'k' })).status);
  }
  expect(statuses).toEqual([201, 201, 500, 500, 500, 500]);
  expect((await rows(t)).map((row) => row.client_id)).toEqual(['0', 'a']);
});

test('a fixed clientId is one scope for all, and key can name another header', async () => {
  const t = await oneApp({ options: { clientId: 'public', key: 'X-Request-Key' } });
  const request = { key: null, headers: { 'x-request-key': 'k' } };
  await t.post('/run', { ...request, client: null });
  expect((await t.post('/run', { ...request, client: 'bob' })).replayed).toBe(true);
  expect((await t.post('/run')).json.detail).toBe('The X-Request-Key header is required.');
});

test('clientId, key and fingerprint can be functions, async ones too', async () => {
  const t = await oneApp({
    route: {
      clientId: async (context) => `tenant/${requestOf(context).user.id}`,
      key: (context) => requestOf(context).body.order,
      fingerprint: async (context) => requestOf(context).body.amount,
    },
  });
  await t.post('/run', { body: { order: 7, amount: 1, sentAt: 1 } });
  expect((await t.post('/run', { body: { order: 7, amount: 1, sentAt: 2 } })).replayed).toBe(true);
  expect((await t.post('/run', { body: { order: 7, amount: 2 } })).status).toBe(422);
  expect((await t.post('/run', { body: {} })).json.code).toBe('idempotency_key_missing');
  expect(await rows(t)).toEqual([{ client_id: 'tenant/alice', key: '7' }]);
});

test("a method's options override the class's, which override the module's; subclasses inherit", async () => {
  @Idempotent({ ttlMs: 2000, clientId: 'class' })
  class Base {
    @Post('class') fromClass() {}
    @Post('method') @Idempotent({ ttlMs: 3000 }) fromMethod() {}
  }
  @Controller()
  class Derived extends Base {
    @Post('derived') added() {}
  }
  const t = await oneApp({ options: { ttlMs: 1000 }, controllers: [Derived] });
  for (const path of ['/run', '/class', '/method', '/derived']) await t.post(path);
  const stored = await t.sql(
    `SELECT client_id || ' ' || (expires_at - created_at) AS text FROM idempotency_keys ORDER BY created_at`,
  );
  expect(stored.map((row) => row.text)).toEqual([
    'alice 00:00:01',
    'class 00:00:02',
    'class 00:00:03',
    'class 00:00:02',
  ]);
});

test('a subclass that overrides every route is protected, also after an app on its base class', async () => {
  const calls = [];
  const counting = { intercept: (_context, next) => (calls.push('interceptor'), next.handle()) };
  @Controller()
  class Base {
    @Post('pay') @Idempotent() pay() {}
  }
  @Controller()
  class Derived extends Base {
    @Post('pay') @UseInterceptors(counting) pay() {
      calls.push('handler');
    }
  }
  await oneApp({ controllers: [Base] });
  // With no other controller, which would name the interceptors too.
  const [t, key] = [await startApp({ controllers: [Derived] }), newKey()];
  await t.post('/pay', { key });
  const { replayed } = await t.post('/pay', { key }).finally(() => t.close());
  expect([replayed, calls]).toEqual([true, ['interceptor', 'handler']]);
});

test('a route that a mixin has copied to another class is protected', async () => {
  class Payable {
    @Post('pay') @Idempotent() pay() {
      return newKey();
    }
  }
  @Controller()
  class Orders {}
  Object.assign(Orders.prototype, { pay: Payable.prototype.pay });
  const [t, key] = [await startApp({ controllers: [Orders] }), newKey()];
  const { text } = await t.post('/pay', { key });
  const retry = await t.post('/pay', { key }).finally(() => t.close());
  expect(retry).toMatchObject({ status: 201, text, replayed: true });
});

test('a decorator that replaces the method without its metadata does not remove the protection', async () => {
  const Wrapping = () => (_target, _name, descriptor) => {
    const method = descriptor.value;
    descriptor.value = function () {
      return method.call(this);
    };
  };
  @Controller()
  class Wrapped {
    @Post('wrapped') @Wrapping() @Idempotent() create() {
      return newKey();
    }
  }
  const [t, key] = [await oneApp({ controllers: [Wrapped] }), newKey()];
  const first = await t.post('/wrapped', { key });
  expect(await t.post('/wrapped', { key })).toMatchObject({ text: first.text, replayed: true });
});

test('forRootAsync takes its options from a provider', async () => {
  const config = moduleOf({
    providers: [{ provide: 'scope', useValue: 'injected' }],
    exports: ['scope'],
  });
  const module = IdempotencyModule.forRootAsync({
    imports: [config],
    inject: ['scope'],
    useFactory: async (clientId) => ({ clientId }),
  });
  const t = await oneApp({ module });
  await t.post('/run', { key: 'k' });
  expect(await rows(t)).toEqual([{ client_id: 'injected', key: 'k' }]);
});

test('works on Fastify in a testing module, which gets its adapter late', async () => {
  @Controller()
  class Payments {
    @Post() @Idempotent() create() {
      return newKey();
    }
  }
  const { url } = await createDatabase();
  const imports = [
    TypeOrmModule.forRoot({ type: 'postgres', url }),
    IdempotencyModule.forRoot({ clientId: 'test' }),
  ];
  const app = (
    await Test.createTestingModule({ imports, controllers: [Payments] }).compile()
  ).createNestApplication(new FastifyAdapter());
  await app.listen(0, '127.0.0.1');
  const post = async () => send(await app.getUrl(), { key: 'k' });
  const [first, second] = [await post(), await post()];
  await app.close();
  expect(second).toMatchObject({ status: 201, text: first.text, replayed: true });
});
