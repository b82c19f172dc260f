import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { IS_LONG } from '../support/long-form.js';

const WARM_UP_KEYS = 500;
const ROUNDS = 4;
const KEYS = Number(process.env.TEST_LEAK_KEYS ?? (IS_LONG ? 100_000 : 4_000));
const TIMEOUT_MS = 300_000 + KEYS * 10;

test(
  `after ${KEYS} keys, some failing, repeated or hanging up, nothing of them is held`,
  async () => {
    const { stdout } = await promisify(execFile)(
      process.execPath,
      ['--expose-gc', 'build/test/postgres/leaks.process.js', WARM_UP_KEYS, ROUNDS, KEYS / ROUNDS],
      { env: process.env, timeout: TIMEOUT_MS - 1000 },
    );
    const { samples, records } = JSON.parse(stdout);
    // One in ten answered 503, which is not stored.
    expect(records).toBe((WARM_UP_KEYS + KEYS) * 0.9);
    for (const { held } of samples)
      expect(held).toEqual({ locks: 0, openTransactions: 0, runners: 0, waiters: 0 });
    // A leak grows in every round. What a busy machine causes, such as a spare connection, does not.
    const growth = samples.slice(1).map((after, i) => after.liveValues - samples[i].liveValues);
    // Each kind of request is a tenth of them, so one entry left by one kind is twice this.
    expect(Math.min(...growth)).toBeLessThan(KEYS / ROUNDS / 20);
    // For what is no object, such as a growing string. Compiled code takes up to 5 MB.
    expect(samples.at(-1).heapBytes - samples[0].heapBytes).toBeLessThan(5_000_000);
  },
  TIMEOUT_MS,
);
