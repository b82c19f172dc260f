import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const SOURCE = 'libs/idempotency/src';

const importsOf = (file) =>
  [...readFileSync(file, 'utf8').matchAll(/from '(\..*)\.js'/g)].map(([, path]) =>
    join(dirname(file), `${path}.ts`),
  );

// The linter's rule on cycles passes over `import type`.
test('the library has no import cycle, even of types', () => {
  const [seen, cycles] = [new Set(), []];
  const visit = (file, path) => {
    if (path.includes(file)) cycles.push(path.slice(path.indexOf(file)));
    if (seen.has(file)) return;
    seen.add(file);
    for (const next of importsOf(file)) visit(next, [...path, file]);
  };
  const files = readdirSync(SOURCE, { recursive: true }).filter((name) => name.endsWith('.ts'));
  for (const name of files) visit(join(SOURCE, name), []);
  expect([seen.size > 100, cycles]).toEqual([true, []]);
});
