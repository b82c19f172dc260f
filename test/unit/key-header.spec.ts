import fc from 'fast-check';
import { clientScope, consumerScope, keyText } from '../../libs/idempotency/src/core/identity.js';
import { parseKeyHeader, readKeyHeader } from '../../libs/idempotency/src/http/key-header.js';

fc.configureGlobal({ seed: 1, numRuns: 500 });
const printable = fc.string({
  unit: fc.oneof(fc.constantFrom('"', '\\', ',', ' '), fc.string({ minLength: 1, maxLength: 1 })),
  minLength: 1,
});
const quote = (key) => `"${key.replace(/["\\]/g, '\\$&')}"`;

test('every key survives quoting', () => {
  fc.assert(fc.property(printable, (key) => parseKeyHeader(quote(key)) === key));
});

test('a bare key is itself', () => {
  const bare = printable.filter((key) => !key.startsWith('"') && !key.includes(', '));
  fc.assert(fc.property(bare, (key) => parseKeyHeader(key) === key));
});

test('two keys are refused, joined or not, in any form', () => {
  const form = fc.oneof(printable.map(quote), fc.uuid());
  fc.assert(
    fc.property(form, form, (a, b) => {
      expect(() => parseKeyHeader(`${a}, ${b}`)).toThrow('idempotency key');
      expect(() => readKeyHeader(['Key', a, 'KEY', b], 'key')).toThrow('more than once');
    }),
  );
});

test('what starts with a quote is either exactly one quoted string or refused', () => {
  fc.assert(
    fc.property(printable, (rest) => {
      let key;
      try {
        key = parseKeyHeader(`"${rest}`);
      } catch (error) {
        return error.code === 'idempotency_key_invalid';
      }
      return quote(key) === `"${rest}`;
    }),
  );
});

test("a header's value is not taken for a name", () => {
  expect(readKeyHeader(['Vary', 'key', 'Other', 'x'], 'key')).toBeUndefined();
});

test('different lists of parts are different keys', () => {
  const parts = fc.array(
    fc.string({ unit: fc.constantFrom('a', ',', '"'), minLength: 1, maxLength: 3 }),
    { minLength: 1, maxLength: 3 },
  );
  fc.assert(
    fc.property(
      parts,
      parts,
      (a, b) => (keyText(a) === keyText(b)) === (a.join('\0') === b.join('\0')),
    ),
  );
});

test("no client's scope is another's, or a consumer's", () => {
  const name = fc.string({
    unit: fc.constantFrom('client:', 'consumer:', 'a'),
    minLength: 1,
    maxLength: 3,
  });
  fc.assert(
    fc.property(
      name,
      name,
      (a, b) =>
        clientScope(a) !== consumerScope(b) && (clientScope(a) === clientScope(b)) === (a === b),
    ),
  );
});
