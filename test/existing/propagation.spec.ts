import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

test.each([
  ['typeorm-transactional', 'esm', []],
  ['typeorm-transactional', 'cjs', ['--import', './build/test/support/as-commonjs.js']],
  ['@nestjs-cls/transactional', 'esm', []],
])(
  '%s keeps the meaning of its propagations and hooks, in the %s build',
  async (library, build, flags) => {
    const program = 'build/test/existing/propagation.process.js';
    const { stdout } = await promisify(execFile)(
      process.execPath,
      [...flags, program, library, build],
      {
        env: process.env,
        timeout: 50_000,
      },
    );
    expect(stdout).toBe('kept\n');
  },
);
