import { randomBytes } from 'node:crypto';
import { inspect } from 'node:util';
import fc from 'fast-check';
import { Vault } from '../../libs/idempotency/src/core/sealing.js';

const secret = randomBytes(32).toString('base64');
const vault = new Vault({ keys: [secret] });
const id = { clientId: 'alice', key: 'k' };
const refusal = expect.objectContaining({ code: 'idempotency_unavailable' });
const bytes = (constraints) => fc.uint8Array(constraints).map((array) => Buffer.from(array));

test('any record comes back as it was', () => {
  const text = fc.string({ unit: 'binary' });
  const headers = fc.dictionary(text, fc.oneof(text, fc.array(text)), { noNullPrototype: true });
  const record = fc.record({
    fingerprint: bytes({ minLength: 32, maxLength: 32 }),
    answer: fc.record({ status: fc.integer({ min: 200, max: 599 }), headers, body: bytes() }),
  });
  const survives = (given) => expect(vault.open(id, vault.seal(id, given))).toEqual(given);
  fc.assert(fc.property(record, survives), { seed: 1 });
});

test.each(['', '1', '{"token":"a text that is longer than a fingerprint"}'])(
  'no flipped bit of a sealed %j goes unnoticed',
  (json) => {
    const sealed = vault.sealBytes(id, 'step', Buffer.from(json));
    expect(vault.openBytes(id, 'step', sealed).toString()).toBe(json);
    for (let bit = 0; bit < sealed.length * 8; bit++) {
      const damaged = Buffer.from(sealed);
      damaged[bit >> 3] ^= 1 << (bit & 7);
      expect(() => vault.openBytes(id, 'step', damaged)).toThrow(refusal);
    }
  },
);

test('a sealed answer that is cut short is refused at every length', () => {
  const clear = { status: 200, headers: {}, body: Buffer.from('{}') };
  const { fingerprint, answer } = vault.seal(id, { fingerprint: randomBytes(32), answer: clear });
  for (let length = 0; length < answer.body.length; length++) {
    const cut = { ...answer, body: answer.body.subarray(0, length) };
    expect(() => vault.open(id, { fingerprint, answer: cut })).toThrow(refusal);
  }
});

test('sealed bytes open only for their own client, key and purpose', () => {
  const sealed = vault.sealBytes({ clientId: 'a', key: 'b","c' }, 'd', Buffer.from('1'));
  for (const [clientId, key, purpose] of [
    ['x', 'b","c', 'd'],
    ['a', 'x', 'd'],
    ['a', 'b","c', 'x'],
    ['a","b', 'c', 'd'],
    ['a', 'b', 'c","d'],
  ]) {
    expect(() => vault.openBytes({ clientId, key }, purpose, sealed)).toThrow(refusal);
  }
});

test('equal texts are sealed differently', () => {
  const seal = () => vault.sealBytes(id, 'step', Buffer.from('1'));
  expect(seal()).not.toEqual(seal());
});

test('clear bytes stay as they are, even a fingerprint that begins like sealed bytes', () => {
  const fingerprint = vault.sealBytes(id, 'step', Buffer.alloc(0)).subarray(0, 32);
  for (const clear of [Buffer.alloc(0), Buffer.from(`"${'é'.repeat(40)}"`), fingerprint]) {
    expect(vault.openBytes(id, 'step', clear)).toBe(clear);
    expect(new Vault().sealBytes(id, 'step', clear)).toBe(clear);
  }
});

test('a key that ends with a line break is the same key', () => {
  const sealed = new Vault({ keys: [`${secret}\n`] }).sealBytes(id, 'step', Buffer.from('1'));
  expect(vault.openBytes(id, 'step', sealed).toString()).toBe('1');
});

describe('bad options', () => {
  function expectRefusal(options, message) {
    let error;
    try {
      new Vault(options);
    } catch (thrown) {
      error = thrown;
    }
    expect(error).toMatchObject({ name: 'TypeError', message: expect.stringContaining(message) });
    expect(inspect(error)).not.toContain(secret.slice(4, 12));
  }

  test.each([
    ['too short', secret.slice(0, 24)],
    [
      'too long',
      Buffer.concat([Buffer.from(secret, 'base64'), Buffer.alloc(1)]).toString('base64'),
    ],
    ['in hex', Buffer.from(secret, 'base64').toString('hex')],
    ['in quotes', `"${secret}"`],
    ['two keys in one', `${secret},${secret}`],
    ['a Buffer', Buffer.from(secret)],
  ])('a key that is %s is named by its position alone', (_, key) =>
    expectRefusal({ keys: [secret, key] }, 'encryption.keys[1] is not 32 bytes in base64'),
  );

  test.each([undefined, ''])('a variable that holds %j is reported as not set', (key) =>
    expectRefusal({ keys: [key] }, 'encryption.keys[0] is not set'),
  );

  test('anything but a list of keys is refused, rather than taken for "off"', () => {
    for (const options of [null, false, secret, {}, { keys: [] }, { keys: secret }, [secret]]) {
      expectRefusal(options, 'encryption.keys must be a list');
    }
  });
});
