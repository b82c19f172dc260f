import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

test.each(['typeorm-transactional', '@nestjs-cls/transactional'])(
  '%s keeps the meaning of its propagations and hooks',
  async (library) => {
    const program = 'build/test/existing/propagation.process.js';
    const { stdout } = await promisify(execFile)(process.execPath, [program, library], {
      env: process.env,
      timeout: 50_000,
    });
    expect(stdout).toBe('kept\n');
  },
);
