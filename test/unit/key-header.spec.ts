import fc from 'fast-check';
import { keyInHeader } from '../../libs/idempotency/src/client/key.js';
import { clientScope, consumerScope, keyText } from '../../libs/idempotency/src/core/identity.js';
import {
  parseKeyHeader,
  readKeyHeader,
} from '../../libs/idempotency/src/http/request/key-header.js';

fc.configureGlobal({ seed: 1, numRuns: 500 });
const printable = fc.string({
  unit: fc.oneof(fc.constantFrom('"', '\\', ',', ' '), fc.string({ minLength: 1, maxLength: 1 })),
  minLength: 1,
});
const quote = (key) => `"${key.replace(/["\\]/g, '\\$&')}"`;

test('every key survives quoting', () => {
  fc.assert(fc.property(printable, (key) => parseKeyHeader(quote(key)) === key));
});

const VALUES = ['1', '-1.5', '"x;\\", y"', 'a/b:c', '*', ':YQ==:', '?0', '@-17', '%"%c3%a9, \\"'];

test('parameters of every type are no part of a quoted key, on the server and in the client', () => {
  const parameter = fc.constantFrom(';v', '; *a_1.-', ...VALUES.map((value) => `;v=${value}`));
  fc.assert(
    fc.property(printable, fc.array(parameter), (key, parameters) => {
      const header = quote(key) + parameters.join('');
      expect([parseKeyHeader(header), keyInHeader(header)]).toEqual([key, key]);
    }),
  );
});

test.each([';', ';V=1', ' ;v=1', ';v=', ';v = 1', ';v=1.2345', ';v=?2', ';v="x', ';v=1, "b"'])(
  'a quoted key followed by %j is refused',
  (rest) => expect(() => parseKeyHeader(`"abc"${rest}`)).toThrow('well-formed'),
);

test('an item of another type is a key as it stands, so stored keys keep their meaning', () => {
  const values = VALUES.filter((value) => !value.startsWith('"'));
  const items = values.flatMap((value) => [value, `${value};v=1`, `${value};v="a, b"`]);
  expect(items.map(parseKeyHeader)).toEqual(items);
});

test('a bare key is itself', () => {
  const bare = printable.filter((key) => !key.startsWith('"') && !/, |^(.+) ?,.*\1$/.test(key));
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

test('a key that is joined to itself with no space is refused, unless it is quoted', () => {
  const bare = printable.filter((key) => !key.startsWith('"'));
  fc.assert(
    fc.property(bare, fc.integer({ min: 2, max: 4 }), (key, count) => {
      const joined = Array(count).fill(key).join();
      expect(() => parseKeyHeader(joined)).toThrow('idempotency key');
      expect(parseKeyHeader(quote(joined))).toBe(joined);
    }),
  );
  expect(['order,7', '7,77', 'a,a,b'].map(parseKeyHeader)).toEqual(['order,7', '7,77', 'a,a,b']);
});

test('what starts with a quote and has no parameters is one quoted string or refused', () => {
  fc.assert(
    fc.property(printable, (rest) => {
      fc.pre(!rest.includes('";'));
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
