import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

test.each(['typeorm-transactional', '@nestjs-cls/transactional'])(
  '@Transactional() from %s joins the request',
  async (library) => {
    const program = 'build/test/existing/transactional.process.js';
    const { stdout } = await promisify(execFile)(process.execPath, [program, library], {
      env: process.env,
      timeout: 50_000,
    });
    expect(stdout).toBe('joined\n');
  },
);
