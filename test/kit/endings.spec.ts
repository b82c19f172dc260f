// Routes that could end an operation too soon, or never.
import { HttpException, Injectable } from '@nestjs/common';
import { Resumable } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { useApp } from '../support/suite.js';
import { check, problemsOf } from './checking.js';

const skip = [
  'retries',
  'concurrent duplicates',
  'lost answer',
  'changed body',
  'second client',
  'failure before commit',
  'interrupted steps',
  'different keys',
];

describe.each(['Postgres', 'MemoryStore'])('on %s', (store) => {
  @Injectable()
  class Checkout {
    body;

    @Resumable('checkout')
    async pay() {
      return this.body();
    }
  }
  const t = useApp({
    providers: [Checkout],
    store: store === 'MemoryStore' ? () => new MemoryStore() : undefined,
  });

  /** `onError` gets the error of the call. `book` says where the last write is made. */
  function checkWith({ onError, book = 'method', needsRequest } = {}) {
    const [checkout, calls] = [t.app.get(Checkout), new Set()];
    let isInRequest;
    t.script.handler = async ({ idempotency, charges }) => {
      checkout.body = async () => {
        if (needsRequest && !isInRequest) throw new Error('There is no request');
        await idempotency.step('order', () => 1);
        await idempotency.step('charge', ({ key }) => void calls.add(key)).catch(onError);
        if (book === 'method') await charges.save({});
      };
      isInRequest = true;
      await checkout.pay().finally(() => (isInRequest = false));
      if (book === 'route') await charges.save({});
    };
    return check(t, { skip, countEffects: async () => (await t.charges()) + calls.size });
  }
  const fail = (status) => Promise.reject(new HttpException('No', status));

  test.each([
    ['lets the error through', undefined],
    ['passes its status on', (error) => fail(error.statusCode ?? 502)],
  ])('a route that %s passes, and nothing stays unfinished', async (_, onError) => {
    expect((await checkWith({ onError })).passed).toEqual(['unknown outcome', 'abandoned steps']);
    expect(await t.idempotency.unfinished()).toEqual([]);
  });

  test.each([
    ['swallows every error', () => {}, 201],
    ['takes every error for a decline', () => fail(402), 402],
    ['takes every 4xx for a decline', (error) => fail(error.statusCode ? 402 : 502), 402],
  ])('a route that %s is caught', async (_, onError, status) => {
    const problems = await problemsOf(checkWith({ onError }));
    expect(problems['unknown outcome']).toMatch(
      new RegExp(`"charge".*ended the operation with ${status}`),
    );
  });

  test.each([
    ['books outside its method', { book: 'route' }, 'changed the count by 1'],
    ['has a method that needs the request', { needsRequest: true }, 'There is no request'],
  ])('a route that %s is caught', async (_, options, problem) => {
    expect(await problemsOf(checkWith(options))).toEqual({
      'abandoned steps': expect.stringContaining(problem),
    });
  });
});
