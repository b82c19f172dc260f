import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { IdempotencyStore } from '../core/store.js';
import { newRecord, StoreProbe } from './store-probe.js';

export interface StoreUnderTest {
  /** Makes the store as one instance of an app would. All that it makes must share their keys. */
  store: () => IdempotencyStore | Promise<IdempotencyStore>;
  /** Whether ending a claim without a commit undoes the work's effects, as a transaction does. */
  rollsBack: boolean;
}

export interface StoreCheck {
  name: string;
  /** Rejects if the store breaks the rule. */
  run: () => Promise<void>;
}

/** The rules of `IdempotencyStore`, as tests for any runner. */
export function storeContract({ store, rollsBack }: StoreUnderTest): StoreCheck[] {
  return Object.entries(RULES).map(([name, check]) => ({
    name,
    async run() {
      const probe = new StoreProbe(await store(), store);
      try {
        await check(probe, rollsBack);
      } finally {
        await probe.releaseAll();
      }
    },
  }));
}

const SHORT_TTL_MS = 100;

const times = <T>(length: number, make: () => Promise<T>): Promise<T[]> =>
  Promise.all(Array.from({ length }, make));

const RULES: Record<string, (probe: StoreProbe, rollsBack: boolean) => Promise<void>> = {
  async 'a committed key returns its record, byte for byte'(probe) {
    const everyByte = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte));
    const texts = ['', 'claimed', '\ufeff€\0\r\n😀'].map((text) => Buffer.from(text));
    for (const body of [everyByte, ...texts, randomBytes(2 ** 20)]) {
      const id = { ...probe.id, key: `body of ${body.length}` };
      await probe.assertReplays(await probe.finish({ id }, newRecord(body)), { id });
    }
  },

  async 'a committed failure is returned like any record'(probe) {
    const record = newRecord(undefined, 500);
    await probe.ending(await probe.claim()).commitFailure(record);
    await probe.assertReplays(record);
  },

  async 'of many claims at once, one wins and the rest are told so without waiting'(probe) {
    const states = (await times(20, () => probe.try())).map(({ state }) => state);
    assert.deepEqual(states.sort(), ['claimed', ...Array<string>(19).fill('in_flight')]);
  },

  async 'another instance sees the claim, and then the record'(probe) {
    const other = await probe.onAnotherInstance();
    const claim = await probe.claim();
    assert.equal((await other.try()).state, 'in_flight', 'instances should share their claims');
    await other.assertReplays(await probe.commit(claim));
    assert.equal(await other.store.forget(probe.id), true);
    await probe.claimSoon();
  },

  async 'a refused duplicate disturbs neither the claim nor the record'(probe) {
    const claim = await probe.claim();
    const brief = { ttlMs: 1 };
    assert.equal((await probe.try(brief)).state, 'in_flight');
    const record = await probe.commit(claim);
    await probe.assertReplays(record, brief);
    await sleep(SHORT_TTL_MS);
    await probe.assertReplays(record);
  },

  async 'replays never conflict with each other'(probe) {
    const record = await probe.finish();
    await times(20, () => probe.assertReplays(record));
  },

  async 'a released key is free'(probe) {
    await probe.ending(await probe.claim()).release();
    assert.equal(await probe.store.find(probe.id), undefined);
    await probe.assertReplays(await probe.commit(await probe.claimSoon()));
  },

  async 'an abandoned key is free only if its effects were undone'(probe, rollsBack) {
    await probe.ending(await probe.claim()).abandon();
    if (!rollsBack) {
      assert.equal((await probe.try()).state, 'unknown');
      assert.equal((await probe.store.find(probe.id))?.state, 'unknown');
      assert.equal(await probe.store.forget(probe.id), true);
    }
    await probe.claimSoon();
  },

  async "a late abandon() leaves the next owner's claim and record alone"(probe) {
    const first = probe.ending(await probe.claim());
    await first.release();
    const second = await probe.claimSoon();
    await first.abandon();
    assert.equal((await probe.try()).state, 'in_flight');
    const record = await probe.commit(second);
    await first.abandon();
    await probe.assertReplays(record);
  },

  async 'requests without a key never meet'(probe) {
    const claims = await times(2, () => probe.claim({ id: undefined }));
    for (const claim of claims) await probe.commit(claim);
    await probe.claim({ id: undefined });
  },

  async 'ids that look alike are different keys'(probe) {
    const pairs = [
      ['a:b', 'c'],
      ['a', 'b:c'],
      ['a', 'b%3Ac'],
      ['a', 'B:C'],
      ['a', 'b:c '],
      ['{a}', `'"\\\n*`],
      ['a', '\u00e9'],
      ['a', 'e\u0301'],
      ['a', '😀'.repeat(127)],
    ];
    const ids = pairs.map(([client, key]) => ({ clientId: probe.id.clientId + client, key }));
    const records = [];
    for (const id of ids) records.push(await probe.finish({ id }));
    for (const [index, id] of ids.entries()) await probe.assertReplays(records[index], { id });
  },

  async 'an expired key is a new key, pruned or not'(probe) {
    await probe.finish({ ttlMs: SHORT_TTL_MS });
    await sleep(2 * SHORT_TTL_MS);
    assert.equal(await probe.store.find(probe.id), undefined);
    assert.equal(await probe.store.forget(probe.id), false);
    const record = await probe.finish();
    await probe.store.prune?.(new AbortController().signal);
    await probe.assertReplays(record);
  },

  async 'a claim does not expire under its owner, however short ttlMs is'(probe) {
    const claim = await probe.claim({ ttlMs: SHORT_TTL_MS });
    await sleep(2 * SHORT_TTL_MS);
    assert.equal((await probe.try()).state, 'in_flight');
    await probe.commit(claim);
  },

  async 'find() shows the record, which lives for ttlMs from its commit'(probe) {
    const [ttlMs, holdMs] = [3_600_000, 300];
    assert.equal(await probe.store.find(probe.id), undefined);
    const claim = await probe.claim({ ttlMs });
    const earlier = { ...probe.id, key: 'earlier' };
    await probe.finish({ id: earlier, ttlMs });
    await sleep(holdMs);
    const record = await probe.commit(claim);

    const [before, found] = [await probe.store.find(earlier), await probe.store.find(probe.id)];
    probe.assertHolds(found, record);
    assert.ok(before?.state === 'finished' && found?.state === 'finished');
    const { createdAt, expiresAt } = found.record;
    assert.ok(Math.abs(+expiresAt - +createdAt - ttlMs) < holdMs / 2, 'it should live for ttlMs');
    assert.ok(+expiresAt - +before.record.expiresAt > holdMs / 2, 'the commit should start ttlMs');
  },

  async 'forget() frees a finished key, and never a live claim'(probe) {
    assert.equal(await probe.store.forget(probe.id), false);
    const claim = await probe.claim();
    assert.equal(await probe.store.forget(probe.id), false);
    assert.equal((await probe.try()).state, 'in_flight');
    await probe.commit(claim);
    assert.equal(await probe.store.forget(probe.id), true);
    await probe.claimSoon();
  },

  async "forgetClient(), if there is one, frees a client's finished keys and no others"(probe) {
    if (!probe.store.forgetClient) return;
    const clientId = `${probe.id.clientId}_*`;
    const own = ['a', 'b', 'c:d'].map((key) => ({ clientId, key }));
    // Each would match if the client's id were read as a prefix or a pattern.
    const others = [
      `${clientId}:a`,
      `${clientId}2`,
      `${probe.id.clientId}x*`,
      `${probe.id.clientId}_x`,
    ].map((other) => ({ clientId: other, key: 'a' }));
    for (const id of [...own, ...others]) await probe.finish({ id });
    const live = { id: { clientId, key: 'live' } };
    const claim = await probe.claim(live);

    assert.equal(await probe.store.forgetClient(clientId), own.length);
    for (const id of own) assert.equal(await probe.store.find(id), undefined);
    for (const id of others) assert.equal((await probe.store.find(id))?.state, 'finished');
    assert.equal((await probe.try(live)).state, 'in_flight');
    await probe.assertReplays(await probe.commit(claim), live);
  },
};
