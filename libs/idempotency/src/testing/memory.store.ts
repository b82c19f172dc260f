import { idText } from '../core/identity.js';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  NewRecord,
  RecordId,
  StepLog,
  StoredOperation,
  UnfinishedPage,
} from '../core/store.js';

interface Entry {
  id: RecordId;
  found: FoundKey;
  expiresAt: number;
  operation?: StoredOperation;
}

const done = (): Promise<void> => Promise.resolve();
const NO_KEY: Claim = { commit: done, commitFailure: done, release: done, abandon: done };

const rank = (startedAt: Date, id: RecordId): string => startedAt.toISOString() + idText(id);
const rankOf = ({ steps, id }: StoredOperation): string => rank(steps[0].startedAt, id);

/** For tests with no database. It rolls nothing back, and its keys live and die with the process. */
export class MemoryStore implements IdempotencyStore {
  private readonly entries = new Map<string, Entry>();

  claim({ id, ttlMs }: ClaimRequest): Promise<ClaimResult> {
    if (!id) return Promise.resolve({ state: 'claimed', claim: NO_KEY });
    const { found, operation } = this.lookUp(id) ?? {};
    if (found && found.state !== 'unfinished') return Promise.resolve(found);
    if (operation && operation.expiresAt <= new Date())
      return Promise.resolve({ state: 'unknown' });
    return Promise.resolve({ state: 'claimed', claim: this.hold(id, ttlMs, operation) });
  }

  find(id: RecordId): Promise<FoundKey | undefined> {
    return Promise.resolve(this.lookUp(id)?.found);
  }

  forget(id: RecordId): Promise<boolean> {
    return Promise.resolve(this.remove(id));
  }

  forgetClient(clientId: string): Promise<number> {
    const own = [...this.entries.values()].filter(({ id }) => id.clientId === clientId);
    return Promise.resolve(own.filter(({ id }) => this.remove(id)).length);
  }

  unfinished({ olderThanMs, limit, after }: UnfinishedPage): Promise<StoredOperation[]> {
    const isOld = ({ steps }: StoredOperation): boolean =>
      steps.every((step) => +(step.finishedAt ?? step.startedAt) <= Date.now() - olderThanMs);
    const operations = [...this.entries.values()]
      .flatMap(({ found, operation }) => (found.state === 'unfinished' ? operation! : []))
      .filter(isOld)
      .filter((operation) => !after || rankOf(operation) > rank(after.startedAt, after))
      .sort((a, b) => (rankOf(a) < rankOf(b) ? -1 : 1));
    return Promise.resolve(operations.slice(0, limit));
  }

  private lookUp(id: RecordId): Entry | undefined {
    const entry = this.entries.get(idText(id));
    return entry && entry.expiresAt > Date.now() ? entry : undefined;
  }

  private remove(id: RecordId): boolean {
    const entry = this.lookUp(id);
    return !!entry && entry.found.state !== 'in_flight' && this.entries.delete(idText(id));
  }

  private hold(id: RecordId, ttlMs: number, begun?: StoredOperation): Claim {
    const held: Entry = {
      id,
      found: { state: 'in_flight' },
      expiresAt: Infinity,
      operation: begun,
    };
    this.entries.set(idText(id), held);
    const isHeld = (): boolean => this.entries.get(idText(id)) === held;

    const end = (found?: FoundKey): Promise<void> => {
      if (!isHeld()) return done();
      if (held.operation && found?.state !== 'finished') {
        this.entries.set(idText(id), { ...held, found: { state: 'unfinished' } });
      } else if (found) this.entries.set(idText(id), { id, found, expiresAt: Date.now() + ttlMs });
      else this.entries.delete(idText(id));
      return done();
    };
    const commit = (record: NewRecord): Promise<void> => {
      const now = Date.now();
      const times = { createdAt: new Date(now), expiresAt: new Date(now + ttlMs) };
      return end({ state: 'finished', record: { ...record, ...times } });
    };
    const whileHeld = (write: () => unknown): Promise<void> =>
      isHeld() ? Promise.resolve(void write()) : Promise.reject(new Error('The claim has ended'));
    const steps: StepLog = {
      begun,
      start: (operation, position, name) =>
        whileHeld(() => {
          held.operation ??= {
            ...operation,
            id,
            expiresAt: new Date(Date.now() + ttlMs),
            steps: [],
          };
          held.operation.steps[position] = { name, startedAt: new Date() };
        }),
      finish: (_, position, result) =>
        whileHeld(() =>
          Object.assign(held.operation!.steps[position], { result, finishedAt: new Date() }),
        ),
    };
    return {
      steps,
      commit,
      commitFailure: commit,
      release: () => end(),
      abandon: () => end({ state: 'unknown' }),
    };
  }
}
