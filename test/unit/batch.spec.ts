import { setImmediate as nextTurn } from 'node:timers/promises';
import { nextBatch } from '../../libs/idempotency/src/core/async.js';

/** One caller joins in each turn of the event loop. Resolves to how many left together, batch by batch. */
async function batchSizes(turns, callers) {
  const sizes = new Map();
  for (let caller = 0; caller < callers; caller++) {
    const batch = nextBatch(turns);
    sizes.set(batch, (sizes.get(batch) ?? 0) + 1);
    await nextTurn();
  }
  await Promise.all(sizes.keys());
  return [...sizes.values()];
}

test.each([
  [1, [1, 1, 1, 1, 1, 1, 1, 1, 1]],
  [2, [2, 2, 2, 2, 1]],
  [4, [4, 4, 1]],
])('a batch leaves after %i turns, however many callers keep coming', async (turns, sizes) => {
  expect(await batchSizes(turns, 9)).toEqual(sizes);
});
