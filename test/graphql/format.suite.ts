import { hash } from 'node:crypto';
import { codesOf, useServer } from './server.js';

// Records outlive a release. If one of these has to change, the old form must still be read.
const KEY = '["k","charge"]';
const FINGERPRINT = hash(
  'sha256',
  '["graphql","charge",{"amount":5,"card":{"number":"42","year":2030}},1]',
);
// From format 3 on, the hash above is hashed again with the host, and with what `vary` lists.
const WITH_HOST = hash('sha256', `["vary","${FINGERPRINT}",{"host":"127.0.0.1"}]`);
const FORMAT_2 =
  '{"value":[0],"nodes":[["object",[["id",7],["amount",5],["createdAt",[1]],["serial",[2]],' +
  '["fee",[3]],["cardNumber"],["parent",[0]],["rest",[4]]],"type:Receipt"],' +
  '["date","86400000"],["bigint","1180591620717411303424"],["scalar","\\"0.29\\"","Money"],' +
  '["list",[null,[5],[6],[7],[8],[9],[10]]],["undefined"],["number","NaN"],["bytes","aGk="],' +
  '["set",[true]],["map",[["a",1]]],["object",[["b","c"]]]]}';
const BODY = `3\x01${FORMAT_2}`;

export function describeFormat() {
  const t = useServer();
  const charge = () =>
    t.mutate(`charge(amount: 5, card: { number: "42" }, idempotencyKey: "k") {
      createdAt serial fee label parent { id } }`);
  const store = (body) =>
    t.sql(
      `INSERT INTO idempotency_keys (client_id, key, fingerprint, status, headers, body, created_at, expires_at)
       VALUES ('alice', $1, decode($2, 'hex'), 200, '{}', $3, now(), now() + interval '1 day')`,
      [KEY, FINGERPRINT, Buffer.from(body)],
    );

  test('is written as it is pinned here', async () => {
    const rest = [
      null,
      undefined,
      NaN,
      Buffer.from('hi'),
      new Set([true]),
      new Map([['a', 1]]),
      { b: 'c' },
    ];
    t.script.run = (receipt) =>
      Object.assign(receipt, { id: 7, createdAt: new Date(86_400_000), parent: receipt, rest });
    await charge();
    expect(
      await t.sql(`SELECT key, encode(fingerprint, 'hex') AS fingerprint, status,
                   convert_from(body, 'UTF8') AS body FROM idempotency_keys`),
    ).toEqual([{ key: KEY, fingerprint: WITH_HOST, status: 200, body: BODY }]);
  });

  test.each([
    [2, FORMAT_2],
    [3, BODY],
  ])('is replayed from format %d', async (_, body) => {
    await store(body);
    expect((await charge()).data.charge).toEqual({
      createdAt: '1970-01-02T00:00:00.000Z',
      serial: '1180591620717411303424',
      fee: '0.29',
      label: 'Receipt 7',
      parent: { id: 7 },
    });
    expect(t.script.calls).toBe(0);
  });

  test('a class that this instance lacks is refused, and nothing runs again', async () => {
    await store(BODY.replace('type:Receipt', 'type:Newer'));
    expect(codesOf(await charge())).toEqual(['idempotency_unavailable']);
    expect(t.script.calls).toBe(0);
  });
}
