import { readdir } from 'node:fs/promises';
import { resolve } from 'node:path';
import { run } from '../support/outside-install.js';

const tool = (name, ...args) => run('.', resolve('node_modules/.bin', name), ...args);

export function describeTarball(tarball) {
  test('holds both builds of every source file, the manual, and nothing else', async () => {
    const listing = await run('.', 'tar', '-tzf', tarball());
    const packed = listing.trim().replaceAll('package/', '').split('\n');
    const sources = await readdir('libs/idempotency/src', { recursive: true });
    const built = sources
      .filter((file) => file.endsWith('.ts'))
      .flatMap((file) => [file.replace(/ts$/, 'js'), file.replace(/ts$/, 'd.ts')])
      .flatMap((file) => [`dist/esm/${file}`, `dist/cjs/${file}`]);
    const isManual = (file) =>
      /^(README|CHANGELOG|CONTRIBUTING|apps\/payments\/README|docs\/.+)\.md$/.test(file);

    expect(packed.filter((file) => !isManual(file)).sort()).toEqual(
      [
        'LICENSE',
        'package.json',
        'dist/cjs/package.json',
        'docs/snippets/job-queue.ts',
        ...built,
      ].sort(),
    );
  });

  test('satisfies publint', async () => {
    expect(await tool('publint', 'run', tarball(), '--strict')).toContain('All good');
  });

  test('has the right types under every module resolution', async () => {
    expect(await tool('attw', tarball())).toContain('No problems found');
  });
}
