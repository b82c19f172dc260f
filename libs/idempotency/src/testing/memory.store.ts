import { idText } from '../core/identity.js';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  NewRecord,
  RecordId,
} from '../core/store.js';

interface Entry {
  found: FoundKey;
  expiresAt: number;
}

/** For tests with no database. It rolls nothing back, and its keys live and die with the process. */
export class MemoryStore implements IdempotencyStore {
  private readonly entries = new Map<string, Entry>();

  claim({ id, ttlMs }: ClaimRequest): Promise<ClaimResult> {
    const found = id && this.lookUp(id);
    return Promise.resolve(found ?? { state: 'claimed', claim: this.hold(id, ttlMs) });
  }

  find(id: RecordId): Promise<FoundKey | undefined> {
    return Promise.resolve(this.lookUp(id));
  }

  forget(id: RecordId): Promise<boolean> {
    const found = this.lookUp(id);
    return Promise.resolve(
      !!found && found.state !== 'in_flight' && this.entries.delete(idText(id)),
    );
  }

  private lookUp(id: RecordId): FoundKey | undefined {
    const entry = this.entries.get(idText(id));
    return entry && entry.expiresAt > Date.now() ? entry.found : undefined;
  }

  private hold(id: RecordId | undefined, ttlMs: number): Claim {
    const held: Entry = { found: { state: 'in_flight' }, expiresAt: Infinity };
    if (id) this.entries.set(idText(id), held);

    const end = (found?: FoundKey): Promise<void> => {
      if (id && this.entries.get(idText(id)) === held) {
        if (found) this.entries.set(idText(id), { found, expiresAt: Date.now() + ttlMs });
        else this.entries.delete(idText(id));
      }
      return Promise.resolve();
    };
    const commit = (record: NewRecord): Promise<void> => {
      const now = Date.now();
      const times = { createdAt: new Date(now), expiresAt: new Date(now + ttlMs) };
      return end({ state: 'finished', record: { ...record, ...times } });
    };
    return {
      commit,
      commitFailure: commit,
      release: () => end(),
      abandon: () => end({ state: 'unknown' }),
    };
  }
}
