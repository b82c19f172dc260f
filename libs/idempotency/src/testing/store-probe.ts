import assert from 'node:assert/strict';
import { randomBytes, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  NewRecord,
  RecordId,
} from '../core/store.js';

const LONG_MS = 60_000;
const TIMEOUT_MS = 20_000;

export function newRecord(body: Buffer = randomBytes(16), status = 201): NewRecord {
  const headers = { 'content-type': 'application/json', link: ['</a>', '</b; é>'] };
  return { fingerprint: randomBytes(32), answer: { status, headers, body } };
}

/** Plain data, so that a store may return its own classes and more members. */
function essentials({ fingerprint, answer: { status, headers, body } }: NewRecord): object {
  return {
    fingerprint: fingerprint.toString('hex'),
    status,
    headers: Object.entries(headers)
      .map((header) => JSON.stringify(header))
      .sort(),
    body: body.toString('base64'),
  };
}

/** The moves that the contract's checks are made of, on a key that no other check uses. */
export class StoreProbe {
  constructor(
    readonly store: IdempotencyStore,
    private readonly makeStore: () => IdempotencyStore | Promise<IdempotencyStore>,
    readonly id: RecordId = { clientId: `contract-${randomUUID()}`, key: 'key' },
    private readonly open = new Set<Claim>(),
  ) {}

  async onAnotherInstance(): Promise<StoreProbe> {
    return new StoreProbe(await this.makeStore(), this.makeStore, this.id, this.open);
  }

  async try(terms: Partial<ClaimRequest> = {}): Promise<ClaimResult> {
    const usual = { id: this.id, ttlMs: LONG_MS, timeoutMs: LONG_MS, patienceMs: TIMEOUT_MS };
    const result = await this.store.claim({ ...usual, ...terms });
    if (result.state === 'claimed') this.open.add(result.claim);
    return result;
  }

  async claim(terms?: Partial<ClaimRequest>): Promise<Claim> {
    const result = await this.try(terms);
    assert.equal(result.state, 'claimed', `the key should be free, but it is ${result.state}`);
    return result.claim;
  }

  /** A refused attempt may hold a lock for a moment after it has answered. */
  async claimSoon(): Promise<Claim> {
    const deadline = Date.now() + TIMEOUT_MS;
    while (Date.now() < deadline) {
      const result = await this.try();
      if (result.state === 'claimed') return result.claim;
      await sleep(20);
    }
    return this.claim();
  }

  async commit(claim: Claim, record = newRecord()): Promise<NewRecord> {
    await this.ending(claim).commit(record);
    return record;
  }

  /** Marks the claim as one that the check ends itself. */
  ending(claim: Claim): Claim {
    this.open.delete(claim);
    return claim;
  }

  async finish(terms?: Partial<ClaimRequest>, record?: NewRecord): Promise<NewRecord> {
    return this.commit(await this.claim(terms), record);
  }

  async assertReplays(record: NewRecord, terms?: Partial<ClaimRequest>): Promise<void> {
    this.assertHolds(await this.try(terms), record);
  }

  assertHolds(result: ClaimResult | FoundKey | undefined, record: NewRecord): void {
    assert.equal(result?.state, 'finished', `the key should be finished, not ${result?.state}`);
    assert.deepEqual(essentials(result.record), essentials(record));
  }

  async releaseAll(): Promise<void> {
    for (const claim of this.open) await claim.release();
  }
}
