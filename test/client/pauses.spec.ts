import { jest } from '@jest/globals';
import { idempotentFetch } from 'nestjs-idempotency-keys/client';

beforeEach(() => jest.useFakeTimers({ now: Date.parse('2030-01-01T00:00:00Z') }));
afterEach(() => (jest.useRealTimers(), jest.restoreAllMocks()));

/** Answers 503 for ever, on a fake clock. `random` is what the jitter draws. */
async function pausesWith(random, headers, init) {
  jest.spyOn(Math, 'random').mockReturnValue(random);
  const times = [];
  const fetch = async () => (times.push(Date.now()), new Response(null, { status: 503, headers }));
  let error;
  idempotentFetch('http://127.0.0.1/', { fetch, ...init }).catch((thrown) => (error = thrown));
  while (!error) await jest.advanceTimersToNextTimerAsync();
  expect(jest.getTimerCount()).toBe(0);
  return { reason: error.reason, pauses: times.slice(1).map((time, i) => time - times[i]) };
}

test('pauses double, and jitter takes off up to half', async () => {
  expect((await pausesWith(1)).pauses).toEqual([250, 500, 1000, 2000, 4000, 8000, 16_000]);
  expect((await pausesWith(0)).pauses).toEqual([125, 250, 500, 1000, 2000, 4000, 8000]);
});

test('pauses end at maxDelayMs and keep their jitter there', async () => {
  const { pauses } = await pausesWith(0, {}, { attempts: 5, maxDelayMs: 600 });
  expect(pauses).toEqual([125, 250, 300, 300]);
});

test.each([
  [{ 'retry-after': '3' }, 3000],
  [{ 'retry-after': 'Tue, 01 Jan 2030 00:00:05 GMT' }, 5000],
  [{ 'retry-after': 'Wed, 01 Jan 2020 00:00:07 GMT', date: 'Wed, 01 Jan 2020 00:00:00 GMT' }, 7000],
  [{ 'retry-after': 'Wed, 01 Jan 2020 00:00:07 GMT' }, 0],
  [{ 'retry-after': 'soon' }, 0],
  [{ 'retry-after': '-1' }, 0],
])('%j adds %i ms', async (headers, addedMs) => {
  expect((await pausesWith(1, headers, { attempts: 2 })).pauses).toEqual([250 + addedMs]);
});

test('a Retry-After beyond maxDelayMs ends the retries at once', async () => {
  expect(await pausesWith(1, { 'retry-after': '31' })).toEqual({
    reason: 'retry_after',
    pauses: [],
  });
});
