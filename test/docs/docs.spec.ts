import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

const read = (path) => readFileSync(path, 'utf8');
const filesIn = (folder, ending) =>
  readdirSync(folder, { recursive: true })
    .filter((name) => name.endsWith(ending))
    .map((name) => join(folder, name));
const squeezed = (code) => code.replace(/\s+/g, '');
const anchorsOf = (page) =>
  [...read(page).matchAll(/^#+ (.*)/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );

const pages = [
  'README.md',
  'CHANGELOG.md',
  'CONTRIBUTING.md',
  ...filesIn('docs', '.md'),
  ...filesIn('apps', '.md'),
];
const compiled = ['docs', 'apps', 'libs']
  .flatMap((folder) => filesIn(folder, '.ts'))
  .map((file) => squeezed(read(file)));

describe.each(pages)('%s', (page) => {
  test('takes its TypeScript from files that are compiled', () => {
    const blocks = [...read(page).matchAll(/```(?:ts|typescript)\n([^]*?)```/g)].map(
      ([, code]) => code,
    );
    const excerpts = blocks.flatMap((code) => code.split('\n\n'));
    expect(
      excerpts.filter((excerpt) => !compiled.some((file) => file.includes(squeezed(excerpt)))),
    ).toEqual([]);
  });

  test('links to pages and headings that exist', () => {
    const links = [...read(page).matchAll(/\]\((?!https:)([^)#]*)#?([^)]*)\)/g)];
    const broken = links.filter(([, path, anchor]) => {
      const target = path ? join(dirname(page), path) : page;
      return !existsSync(target) || (anchor && !anchorsOf(target).includes(anchor));
    });
    expect(broken.map(([link]) => link)).toEqual([]);
  });
});

test('every error code has its row in the manual', () => {
  const codes = (text) => [...new Set(text.match(/idempotency_(?!keys)\w+/g))].sort();
  expect(codes(read('docs/errors.md'))).toEqual(
    codes(read('libs/idempotency/src/core/exception.ts')),
  );
});

test('every page that a shipped page links to is shipped', () => {
  const { files } = JSON.parse(read('package.json'));
  const isShipped = (path) => ['README.md', ...files].includes(path) || /^docs\/.*\.md$/.test(path);
  const targets = pages
    .filter(isShipped)
    .flatMap((page) =>
      [...read(page).matchAll(/\]\((?!https:)([^)#]+)/g)].map(([, path]) =>
        join(dirname(page), path),
      ),
    );
  expect(targets.filter((path) => !isShipped(path))).toEqual([]);
});

test("the tests that the contributors' page names exist", () => {
  const named = [...read('CONTRIBUTING.md').matchAll(/`(?:test\/)?([\w/-]+\/[\w.-]+\.spec\.ts)`/g)];
  expect(
    named.filter(([, path]) => !existsSync(join('test', path))).map(([, path]) => path),
  ).toEqual([]);
  expect(named.length).toBeGreaterThan(10);
});

test('the README lists every page', () => {
  expect(filesIn('docs', '.md').filter((page) => !read('README.md').includes(`(${page})`))).toEqual(
    [],
  );
});
