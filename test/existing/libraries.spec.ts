import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

describe.each(['typeorm-transactional', '@nestjs-cls/transactional'])('%s', (library) => {
  test.each([
    ['joins the request with @Transactional()', 'transactional', 'joined\n'],
    ['keeps the meaning of its propagations and hooks', 'propagation', 'kept\n'],
  ])('%s', async (_, name, lastWord) => {
    const program = `build/test/existing/${name}.process.js`;
    const { stdout } = await promisify(execFile)(process.execPath, [program, library], {
      env: process.env,
      timeout: 50_000,
    });
    expect(stdout).toBe(lastWord);
  });
});
