import { readdirSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';

test('the built client imports only its own files and uses no Node global', () => {
  const folder = 'dist/esm/client';
  const code = readdirSync(folder)
    .filter((name) => name.endsWith('.js'))
    .map((name) => readFileSync(`${folder}/${name}`, 'utf8'))
    .join('\n');
  expect(code).toContain('function idempotentFetch');
  expect(code).not.toMatch(/from '(?!\.\/)|\b(Buffer|process|require|setImmediate)\b/);
});

test('it loads as CommonJS', () => {
  const client = createRequire(import.meta.url)('../../dist/cjs/client/index.js');
  expect(Object.keys(client).sort()).toEqual(['UnsettledError', 'contentKey', 'idempotentFetch']);
});
