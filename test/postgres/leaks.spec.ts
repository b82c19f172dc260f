import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { IS_LONG } from '../support/long-form.js';

const WARM_UP_KEYS = 500;
const KEYS = Number(process.env.TEST_LEAK_KEYS ?? (IS_LONG ? 100_000 : 2_000));
const TIMEOUT_MS = 300_000 + KEYS * 10;

test(
  `after ${KEYS} keys, some failing, repeated or hanging up, nothing of them is held`,
  async () => {
    const { stdout } = await promisify(execFile)(
      process.execPath,
      ['--expose-gc', 'build/test/postgres/leaks.process.js', WARM_UP_KEYS, KEYS],
      { env: process.env, timeout: TIMEOUT_MS - 1000 },
    );
    const { before, after, records } = JSON.parse(stdout);
    // One in ten answered 503, which is not stored.
    expect(records).toBe((WARM_UP_KEYS + KEYS) * 0.9);
    expect(after.held).toEqual({ locks: 0, openTransactions: 0, runners: 0, waiters: 0 });
    // Each kind of request is a tenth of them, so one entry left by one kind is twice this.
    expect(after.liveValues - before.liveValues).toBeLessThan(KEYS / 20);
    // For what is no object, such as a growing string. Compiled code takes up to 5 MB.
    expect(after.heapBytes - before.heapBytes).toBeLessThan(5_000_000);
  },
  TIMEOUT_MS,
);
