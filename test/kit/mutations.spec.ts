import 'reflect-metadata';
import { checkIdempotency } from 'nestjs-idempotency-keys/testing';
import { startServer, useServer } from '../graphql/server.js';
import { Charge } from '../support/charge.entity.js';
import { inLongForm } from '../support/long-form.js';
import { problemsOf } from './checking.js';

const query = `mutation Pay($key: String, $amount: Int!) { charge(idempotencyKey: $key, amount: $amount) { id } }`;

/** With no `key` among the variables, the header is the key. */
const check = (t, variables = (key) => ({ key }), options?) =>
  checkIdempotency(t.app, {
    request: (key) => ({
      path: '/graphql',
      headers: { 'x-client': 'alice' },
      body: { query, variables: { ...variables(key), amount: 5 } },
    }),
    changedBody: (key) => ({ query, variables: { ...variables(key), amount: 6 } }),
    otherClient: { headers: { 'x-client': 'bob' } },
    countEffects: t.charges,
    ...options,
  });

describe.each(['Apollo', ...inLongForm('Mercurius')])('on %s', (driver) => {
  const t = useServer({ driver });

  test('a right mutation passes with its key as an argument', async () => {
    expect(Object.keys((await check(t)).skipped)).toEqual([
      'interrupted steps',
      'unknown outcome',
      'abandoned steps',
      'racing keys',
    ]);
  });

  test('a mutation with steps passes with its key in the header', async () => {
    t.script.instead = (amount) =>
      t.idempotency.step('row', () => t.dataSource.manager.save(Charge, { amount }));
    const { skipped } = await check(t, () => ({}), { changedBody: undefined });
    expect(Object.keys(skipped)).toEqual(['changed body', 'abandoned steps', 'racing keys']);
  });

  test('a write that outlives the rollback is caught', async () => {
    t.script.instead = async () =>
      (await t.sql('INSERT INTO charges DEFAULT VALUES RETURNING id'))[0];
    expect(Object.keys(await problemsOf(check(t)))).toEqual([
      'failure before commit',
      'different keys',
    ]);
  });

  test('an error under HTTP 200 is no success, even if it has an effect', async () => {
    t.script.instead = () =>
      t.sql('INSERT INTO charges DEFAULT VALUES').then(() => Promise.reject(new Error('Broken')));
    await expect(check(t)).rejects.toThrow(/must succeed.*got 500.*Broken/);
  });
});

test('a shared client id and a fingerprint that ignores the arguments are caught', async () => {
  const t = await startServer({
    route: { options: { clientId: 'everyone', fingerprint: () => null } },
  });
  expect(await problemsOf(check(t).finally(t.close))).toEqual({
    'changed body': expect.stringContaining('"fingerprint"'),
    'second client': expect.stringContaining('"clientId"'),
  });
});
