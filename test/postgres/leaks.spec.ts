import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

test('after 100 000 keys, some failing or hanging up, maps, timers and locks are where they began', async () => {
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['--expose-gc', 'build/test/postgres/leaks.process.js'],
    { env: process.env, timeout: 590_000 },
  );
  const { before, after, records } = JSON.parse(stdout);
  // One in ten answered 503, which is not stored.
  expect(records).toBe(102_000 * 0.9);
  expect(after.held).toEqual(before.held);
  expect(after.held).toMatchObject({ turns: 0, unfinished: 0, connectionsInUse: 0, locks: 0 });
  // Under 50 bytes a key, which is less than the smallest entry of a map.
  expect(after.heapBytes - before.heapBytes).toBeLessThan(5_000_000);
}, 600_000);
