import { ClassSerializerInterceptor, Injectable, Scope, UseInterceptors } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { Args, GqlExecutionContext, Query, Resolver } from '@nestjs/graphql';
import { createClient } from 'graphql-ws';
import { Idempotent } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { catchError, of, tap } from 'rxjs';
import WebSocket from 'ws';
import { byMutationId } from '../../docs/snippets/graphql.js';
import { gate } from '../support/waiting.js';
import { codesOf, startServer } from './server.js';

export function describeApps() {
  const CHARGE = 'charge(amount: 5) { id }';
  const started = [];
  const start = async (config) => started[started.push(await startServer(config)) - 1];
  afterEach(() => Promise.all(started.splice(0).map((t) => t.close())));

  test("the module's functions for routes find the request, and its fingerprint is left out", async () => {
    const request = (context) => context.switchToHttp().getRequest();
    const t = await start({
      options: {
        clientId: (context) => `account-${request(context).user.id}`,
        key: (context) => request(context).headers['x-request-id'],
        fingerprint: (context) => request(context).body.amount,
      },
    });
    const headers = { 'x-request-id': 'r' };
    await t.mutate(CHARGE, { headers });
    const found = await t.idempotency.find({ clientId: 'account-alice', key: ['r', 'charge'] });
    expect(found).toMatchObject({ state: 'finished' });
    const other = await t.mutate('charge(amount: 6) { id }', { headers });
    expect(codesOf(other)).toEqual(['idempotency_key_reused']);
  });

  test.each(['Apollo', 'Mercurius'])(
    "a class marked @Resolver('Mutation') is protected on %s",
    async (driver) => {
      let calls = 0;
      @Resolver('Mutation')
      class Payments {
        @Idempotent() pay() {
          return ++calls;
        }
      }
      const typeDefs = 'type Query { a: Int } type Mutation { pay: Int }';
      const t = await start({
        driver,
        provide: () => Payments,
        options: { clientId: () => 'alice' },
        graphql: { typeDefs, resolvers: {} },
      });
      const pay = () => t.mutate('pay', { key: 'k' });
      expect([await pay(), await pay()]).toEqual(Array(2).fill({ data: { pay: 1 } }));
    },
  );

  test("the manual's clientMutationId is the key, so one that repeats is taken for a retry", async () => {
    const paid = [];
    @Resolver('Mutation')
    class Payments {
      @byMutationId pay(@Args('input') { clientMutationId }) {
        return paid.push(clientMutationId);
      }
    }
    const typeDefs = `type Query { a: Int } input Pay { clientMutationId: String }
                      type Mutation { pay(input: Pay): Int }`;
    const t = await start({
      provide: () => Payments,
      options: { clientId: () => 'alice' },
      graphql: { typeDefs, resolvers: {} },
    });
    const pay = async (id) =>
      (await t.mutate(`pay(input: { clientMutationId: "${id}" })`)).data.pay;
    expect([await pay('0'), await pay('1'), await pay('0')]).toEqual([1, 2, 1]);
    expect(paid).toEqual(['0', '1']);
  });

  test('a mutation with a consumer needs a word on encryption, and compares credentials', async () => {
    const route = { options: { consumer: 'refresh' } };
    await expect(start({ route })).rejects.toThrow('"encryption: false"');
    const docsUrl = 'https://api.test/keys';
    const t = await start({ route, options: { encryption: false, docsUrl } });
    const send = (cookie) => t.mutate(CHARGE, { key: 'k', headers: { cookie } });
    expect(await send('a')).toEqual(await send('a'));
    expect((await send('b')).errors[0].extensions).toMatchObject({ status: 422, docsUrl });
  });

  test("the decorator's key and fingerprint can read the arguments", async () => {
    const args = (context) => GqlExecutionContext.create(context).getArgs();
    const options = {
      key: (context) => args(context).card?.number,
      fingerprint: (context) => args(context).amount,
      required: false,
    };
    const t = await start({ route: { options } });
    const pay = (year) =>
      t.mutate(`charge(amount: 5, card: { number: "1", year: ${year} }) { id }`);
    expect(await pay(2031)).toEqual(await pay(2032));
    expect(await t.mutate(CHARGE)).not.toEqual(await t.mutate(CHARGE));
    expect([await t.charges(), await t.records()]).toEqual([3, 1]);
  });

  test('interceptors run once, inside the protection, and what they make is stored', async () => {
    let seen = 0;
    const counter = { intercept: (_, next) => next.handle().pipe(tap(() => seen++)) };
    const t = await start({
      route: { decorators: [UseInterceptors(counter)] },
      providers: [{ provide: APP_INTERCEPTOR, useClass: ClassSerializerInterceptor }],
    });
    t.script.run = (receipt) => Object.assign(receipt, { fee: null });
    const fields = 'charge(amount: 5, card: { number: "secret" }) { cardNumber year }';
    const first = await t.mutate(fields, { key: 'k' });
    expect(first).toEqual({ data: { charge: { cardNumber: null, year: expect.any(Number) } } });
    expect(await t.mutate(fields, { key: 'k' })).toEqual(first);
    expect(seen).toBe(1);
  });

  test('an interceptor cannot turn a failure into a stored success', async () => {
    const fallback = {
      intercept: (_, next) => next.handle().pipe(catchError(() => of({ id: 0 }))),
    };
    const t = await start({ route: { decorators: [UseInterceptors(fallback)] } });
    t.script.run = () => Promise.reject(new Error('Declined'));
    await t.mutate(CHARGE, { key: 'k' });
    expect([await t.charges(), await t.records()]).toEqual([0, 0]);
  });

  test('a request-scoped resolver is protected, on another store too', async () => {
    const t = await start({
      route: { decorators: [Injectable({ scope: Scope.REQUEST })] },
      options: { store: new MemoryStore() },
    });
    const first = await t.mutate(CHARGE, { key: 'k' });
    expect(await t.mutate(CHARGE, { key: 'k' })).toEqual({ data: first.data });
    expect(t.script.calls).toBe(1);
  });

  test('a running key and a timeout are retryable', async () => {
    const t = await start({ options: { waitMs: 0, timeoutMs: 1000 } });
    const held = gate();
    t.script.run = held.pass;
    const first = t.mutate(CHARGE, { key: 'k' });
    await held.reached;
    const answers = await Promise.all([t.mutate(CHARGE, { key: 'k' }), first]);
    held.open();
    expect(answers.map(({ errors }) => errors[0].extensions)).toMatchObject([
      { code: 'idempotency_key_in_flight', status: 409, retryable: true },
      { code: 'idempotency_timeout', status: 503, retryable: true },
    ]);
    expect(await t.charges()).toBe(0);
  });

  test('over a WebSocket, a subscription is left alone and only the argument is a key', async () => {
    const t = await start({
      graphql: {
        subscriptions: { 'graphql-ws': true },
        context: ({ req, extra }) => ({ req: req ?? extra.request }),
      },
    });
    const headers = { 'x-client': 'alice', 'idempotency-key': 'of-the-socket' };
    const client = createClient({
      url: `${t.url.replace('http', 'ws')}/graphql`,
      webSocketImpl: class extends WebSocket {
        constructor(url, protocol) {
          super(url, protocol, { headers });
        }
      },
    });
    const ask = async (query) => {
      for await (const answer of client.iterate({ query })) return answer;
    };
    try {
      expect(await ask('subscription { ticks }')).toEqual({ data: { ticks: 1 } });
      expect(t.outcomes).toEqual([]);
      expect(codesOf(await ask(`mutation { ${CHARGE} }`))).toEqual(['idempotency_key_missing']);
      const keyed = 'mutation { charge(amount: 5, idempotencyKey: "k") { id } }';
      expect(await ask(keyed)).toEqual(await ask(keyed));
      expect(await t.charges()).toBe(1);
    } finally {
      await client.dispose();
    }
  });

  describe('start-up fails where the decorator would do nothing', () => {
    test('on a query', async () => {
      @Resolver()
      class Reader {
        @Query('ping') @Idempotent() read() {}
      }
      await expect(start({ providers: [Reader] })).rejects.toThrow(
        'cannot protect Reader.read: it is not a @Mutation()',
      );
    });

    test('on a resolver with no mutation', async () => {
      @Resolver()
      @Idempotent()
      class Reader {
        @Query('ping') read() {}
      }
      await expect(start({ providers: [Reader] })).rejects.toThrow('it has no @Mutation()');
    });

    test('on a resolver from a factory', async () => {
      const provide = (Shop) => ({ provide: Shop, useFactory: () => new Shop() });
      await expect(start({ provide })).rejects.toThrow('useFactory');
    });
  });
}
