import { cp, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { install, LIBRARY, run } from '../support/outside-install.js';

/** Installs a stack and the library into `folder`, and compiles one of the apps here against them. */
export async function buildApp(folder, source, stack, library, generate?) {
  const { type, dependencies, allowScripts, compilerOptions, flags = [] } = stack;
  await install(
    folder,
    {
      type,
      allowScripts,
      dependencies: { ...dependencies, '@types/node': '20', [LIBRARY]: library },
      jest: { rootDir: 'src', transform: { '\\.ts$': 'ts-jest' } },
    },
    ...flags,
  );
  await cp(join('test/packaging', source), join(folder, 'src'), { recursive: true });
  const tsconfig = {
    compilerOptions: { ...compilerOptions, rootDir: 'src', outDir: 'dist' },
    exclude: ['**/*.test.ts', 'dist'],
  };
  await writeFile(join(folder, 'tsconfig.json'), JSON.stringify(tsconfig));
  await generate?.();
  await run(folder, 'node_modules/.bin/tsc');
}

/** The name of every package that npm installed, at any depth. */
export async function installedPackages(folder) {
  const { packages } = JSON.parse(await readFile(join(folder, 'package-lock.json'), 'utf8'));
  return Object.keys(packages).map((path) => path.split('node_modules/').at(-1));
}
