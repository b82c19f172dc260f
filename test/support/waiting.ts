import { setTimeout as sleep } from 'node:timers/promises';

export { sleep };

/** Polls until `condition` gives something truthy, and returns that. */
export async function until(condition, timeoutMs = 15_000) {
  const deadline = Date.now() + timeoutMs;
  for (;;) {
    const value = await condition();
    if (value) return value;
    if (Date.now() > deadline) throw new Error(`Still false after ${timeoutMs} ms: ${condition}`);
    await sleep(10);
  }
}

/** Holds a handler at `pass()` until the test calls `open()`. */
export function gate() {
  let open, arrive;
  const opened = new Promise((resolve) => (open = resolve));
  const reached = new Promise((resolve) => (arrive = resolve));
  return { open, reached, pass: () => (arrive(), opened) };
}
