import timers from 'node:timers/promises';
import { jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';
import { useApp } from '../support/suite.js';

const t = useApp({ store: () => new MemoryStore() });

afterEach(() => {
  jest.runOnlyPendingTimers();
  jest.useRealTimers();
  jest.restoreAllMocks();
});

test('a route on MemoryStore answers and replays under fake timers', async () => {
  jest.useFakeTimers({ doNotFake: ['nextTick', 'queueMicrotask'] });
  // Sinon and node:test replace this one too.
  jest.spyOn(timers, 'setImmediate').mockReturnValue(new Promise(() => {}));
  t.script.handler = () => 'paid';
  expect(await t.post('/run', { key: 'k' })).toMatchObject({ text: 'paid', replayed: false });
  expect(await t.post('/run', { key: 'k' })).toMatchObject({ text: 'paid', replayed: true });
}, 10_000);
