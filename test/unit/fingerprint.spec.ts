import { execFile } from 'node:child_process';
import { hash as sha } from 'node:crypto';
import { isDeepStrictEqual, promisify } from 'node:util';
import fc from 'fast-check';
import { fingerprintOf } from '../../libs/idempotency/src/core/fingerprint.js';

fc.configureGlobal({ seed: 1, numRuns: 500 });
const hash = (value) => fingerprintOf(value).toString('hex');

/** JSON text with its members reversed, its white space changed and every character escaped. */
function respelled(value) {
  if (typeof value === 'string')
    return `"${value.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)}"`;
  if (Array.isArray(value)) return `[ ${value.map(respelled).join(',\r\n')} ]`;
  if (typeof value !== 'object' || value === null) return JSON.stringify(value);
  return `{\t${Object.entries(value)
    .reverse()
    .map(([name, member]) => `${respelled(name)} : ${respelled(member)}`)
    .join()}}`;
}

test('member order, white space and escapes do not count', () => {
  fc.assert(
    fc.property(
      fc.json({ stringUnit: 'binary' }),
      (text) => hash(JSON.parse(text)) === hash(JSON.parse(respelled(JSON.parse(text)))),
    ),
  );
});

test('values match exactly when they are equal', () => {
  // A small alphabet of look-alikes, so that near misses are common.
  const leaf = fc.constantFrom(
    1,
    '1',
    null,
    'null',
    true,
    '',
    ',',
    '"',
    '[]',
    '1,1',
    '\ud800',
    '\ufffd',
  );
  const { value } = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 2 },
      leaf,
      fc.array(tie('value'), { maxLength: 2 }),
      fc.dictionary(fc.constantFrom('0', 'a', 'a":1,"b', '__proto__', 'toJSON'), tie('value'), {
        maxKeys: 2,
      }),
    ),
  }));
  const parsed = value.map((each) => JSON.parse(JSON.stringify(each)));
  fc.assert(
    fc.property(fc.array(parsed, { minLength: 12 }), (values) =>
      values.every((a) => values.every((b) => (hash(a) === hash(b)) === isDeepStrictEqual(a, b))),
    ),
    { numRuns: 100 },
  );
});

test('the hash is that of JSON with sorted members, at any size', () => {
  const sorted = (value) => {
    if (typeof value !== 'object' || value === null) return JSON.stringify(value);
    if (Array.isArray(value)) return `[${value.map(sorted)}]`;
    const names = Object.keys(value).sort();
    return `{${names.map((name) => `${JSON.stringify(name)}:${sorted(value[name])}`)}}`;
  };
  const text = fc.string({ unit: fc.constantFrom(...'a"\\\n\x7fé😀\u2028', '\ud800', '\udc00') });
  const row = fc.dictionary(fc.constantFrom('b', 'a', '10', '9'), fc.oneof(text, fc.jsonValue()));
  fc.assert(
    fc.property(fc.array(row), fc.constantFrom(1, 200), (rows, copies) => {
      const value = Array(copies).fill(rows);
      return hash(value) === sha('sha256', sorted([value]));
    }),
    { numRuns: 100 },
  );
});

test('any value may fall on the end of a piece of 16 kB', () => {
  const tails = [
    'plain',
    'é',
    '東'.repeat(70),
    '😀',
    'a"\n',
    '\ud800',
    'x'.repeat(65),
    -1.5e-7,
    {},
  ];
  for (let padding = 16_150; padding < 16_400; padding++) {
    // Short items, since a long text passes the piece by.
    const items = [...Array(padding >> 2).fill('x'), 'x'.repeat(padding % 4)];
    for (const tail of tails) {
      const value = [...items, tail, null];
      expect(hash(value)).toBe(sha('sha256', JSON.stringify([value])));
    }
  }
});

test('a hash that fails, or that a toJSON() takes, leaves no trace in another', () => {
  const expected = sha('sha256', '[["before","own","after"]]');
  const hashesToo = { toJSON: () => hash('x'.repeat(60)) && 'own' };
  expect(hash(['before', hashesToo, 'after'])).toBe(expected);
  expect(() => hash(['half', Symbol()])).toThrow('cannot be compared');
  expect(hash(['before', 'own', 'after'])).toBe(expected);
});

test('a 9 MB array of numbers is hashed in a small heap', async () => {
  const program = `
    const { fingerprintOf } = require('./dist/cjs/core/fingerprint.js');
    const text = '[' + '1,'.repeat(4_500_000) + '1]';
    console.log(fingerprintOf(JSON.parse(text)).toString('hex'));`;
  const flags = ['--max-old-space-size=128', '--input-type=commonjs', '-e', program];
  const { stdout } = await promisify(execFile)(process.execPath, flags);
  expect(stdout.trim()).toBe(sha('sha256', `[[${'1,'.repeat(4_500_000)}1]]`));
});

test('what JSON would blur stays apart', () => {
  const values = [
    undefined,
    null,
    NaN,
    Infinity,
    1,
    1n,
    '1',
    Buffer.from('1'),
    new ArrayBuffer(1),
    new ArrayBuffer(2),
    [49],
    {},
    [],
    new Set(),
    new Set([1]),
    new Map([[1, 2]]),
    new Map([[1, 3]]),
    new Date(0),
    new Date(1),
  ];
  expect(new Set(values.map(hash)).size).toBe(values.length);
});

test('a cycle and what cannot be listed are refused', () => {
  const cycle = {};
  cycle.self = cycle;
  expect(() => hash(cycle)).toThrow('nested more than 100');
  for (const opaque of [() => 1, new Blob(['a']), new WeakMap()])
    expect(() => hash({ opaque })).toThrow('cannot be compared');
});
