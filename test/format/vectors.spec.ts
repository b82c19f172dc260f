// Two releases running side by side must agree on everything here. The vectors were computed apart
// from the library, from docs/stored-format.md. Changing one breaks what users have stored.
import { UseInterceptors } from '@nestjs/common';
import { AnyFilesInterceptor } from '@nestjs/platform-express';
import { PRUNE_LOCK, SCHEMA_LOCK } from '../../libs/idempotency/src/postgres/tables/lock-id.js';
import { multipart } from '../support/http-client.js';
import { useApp } from '../support/suite.js';

const t = useApp({ decorators: [UseInterceptors(AnyFilesInterceptor())] });
const PATH = '/orders/a%20b/pay?b=2&a=1';
const REQUEST = {
  key: 'key-1',
  headers: { host: 'API.test:80' },
  body: { tags: ['é', null], amount: 100 },
};
const FINGERPRINT = '7ff58b5db9809ce4ae4c9a5d288394b2cc646ce6a19e2ed351cb2677e6f833e4';
const stored = () =>
  t.sql(`SELECT client_id, key, encode(fingerprint, 'hex') AS fingerprint, status, headers::text,
             convert_from(body, 'UTF8') AS body FROM idempotency_keys`);

test('the columns', async () => {
  const columns = await t.sql(`SELECT attname || ' ' || atttypid::regtype AS text FROM pg_attribute
                                 WHERE attrelid = 'idempotency_keys'::regclass AND attnum > 0 ORDER BY attnum`);
  expect(columns.map(({ text }) => text).join(', ')).toBe(
    'client_id text, key text, fingerprint bytea, status smallint, headers json, body bytea, ' +
      'created_at timestamp with time zone, expires_at timestamp with time zone',
  );
});

test("a request's row, lock and derived key", async () => {
  let seen;
  t.script.handler = async ({ idempotency }) => {
    const locks =
      await t.sql(`SELECT (classid::int8 << 32) | objid::int8 AS id FROM pg_locks JOIN pg_database d
                                 ON d.oid = database WHERE locktype = 'advisory' AND mode = 'ShareLock' AND datname = current_database()`);
    seen = { locks, derived: idempotency.deriveKey('processor') };
    return { ok: true };
  };
  const { headers } = await t.post(PATH, REQUEST);
  expect(seen).toEqual({
    locks: [{ id: '5608923168101698528' }],
    derived: '9ffb5571d907bb5611d92fb6d36bdc35a26fbfdc9173ef91ff8c7c3ad1f71e36',
  });
  expect(await stored()).toEqual([
    {
      ...{
        client_id: 'alice',
        key: 'key-1',
        fingerprint: FINGERPRINT,
        status: 201,
        body: '{"ok":true}',
      },
      headers: JSON.stringify({
        'content-type': 'application/json; charset=utf-8',
        etag: headers.etag,
      }),
    },
  ]);
});

test('a row in this format is replayed', async () => {
  await t.sql(`INSERT INTO idempotency_keys VALUES ('alice', 'key-1', '\\x${FINGERPRINT}', 402,
                 '{"content-type":"text/plain","link":["<a>","<b>"]}', 'declined', now(), 'infinity')`);
  expect(await t.post(PATH, REQUEST)).toMatchObject({
    status: 402,
    text: 'declined',
    replayed: true,
    headers: { link: '<a>, <b>' },
  });
});

test("an upload's fingerprint", async () => {
  const { headers, body } = await multipart({ note: 'x' }, { file: 'content' });
  await t.post('/run', { body, headers: { ...headers, host: 'api.test' } });
  expect((await stored())[0].fingerprint).toBe(
    '543ffea74c44d874e58dfb92acddc18c234afdb6d9c38c4eb3f8d3d26197779d',
  );
});

test("the row of a consumer's run()", async () => {
  const payload = {
    when: new Date(0),
    big: 1n,
    bytes: Buffer.from('a'),
    list: [undefined],
    set: new Set([1]),
    none: undefined,
  };
  await t.idempotency.run({ consumer: 'ledger', key: ['order', 7], payload }, () => ({ id: 1 }));
  expect(await stored()).toEqual([
    {
      client_id: 'consumer:ledger',
      key: '["order","7"]',
      fingerprint: '656c839dc35cadee0187fdc70bbc91a3055b9bbd76244c7927baab127d43d898',
      status: 200,
      headers: '{}',
      body: '{"id":1}',
    },
  ]);
});

test('the locks for creating and pruning the table', () => {
  expect([SCHEMA_LOCK, PRUNE_LOCK]).toEqual(['2719032363145213689', '-7019869509029515443']);
});
