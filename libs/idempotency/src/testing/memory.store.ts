import { idText } from '../core/identity.js';
import { MAX_BACK_OFF_MS, RESUMED_STATUS } from '../core/store.js';
import type {
  Claim,
  ClaimRequest,
  ClaimResult,
  DueQuery,
  FoundKey,
  IdempotencyStore,
  KeyState,
  NewRecord,
  RecordId,
  StepLog,
  StoredOperation,
  UnfinishedPage,
} from '../core/store.js';
import { MemoryLocks } from './memory-locks.js';

interface Entry {
  id: RecordId;
  found: FoundKey;
  expiresAt: number;
  operation?: StoredOperation;
}

const idleSince = ({ steps }: StoredOperation): number =>
  +(steps.at(-1)!.finishedAt ?? steps.at(-1)!.startedAt);

/** A copy, as a database would give. */
const snapshotOf = (operation: StoredOperation): StoredOperation => ({
  ...operation,
  isExpired: operation.expiresAt <= new Date(),
  steps: operation.steps.map((step) => ({ ...step })),
});

const done = (): Promise<void> => Promise.resolve();

const rank = (startedAt: Date, id: RecordId): string => startedAt.toISOString() + idText(id);
const rankOf = ({ steps, id }: StoredOperation): string => rank(steps[0].startedAt, id);

/** For tests with no database. It rolls nothing back, and its keys live and die with the process. */
export class MemoryStore implements IdempotencyStore {
  private readonly entries = new Map<string, Entry>();
  private readonly locks = new MemoryLocks();
  private readonly putOffUntil = new WeakMap<StoredOperation, number>();

  claim({ id, ttlMs }: ClaimRequest): Promise<ClaimResult> {
    if (!id) return Promise.resolve({ state: 'claimed', claim: this.withoutKey() });
    const entry = this.lookUp(id);
    const found = entry?.found;
    const isResumed = found?.state === 'finished' && found.record.answer.status === RESUMED_STATUS;
    if (found && found.state !== 'unfinished' && !isResumed)
      return Promise.resolve(found as KeyState);
    return Promise.resolve({ state: 'claimed', claim: this.hold(id, ttlMs, entry) });
  }

  find(id: RecordId): Promise<FoundKey | undefined> {
    const { found, operation } = this.lookUp(id) ?? {};
    return Promise.resolve(operation ? { ...found!, operation: snapshotOf(operation) } : found);
  }

  forget(id: RecordId): Promise<boolean> {
    return Promise.resolve(this.remove(id));
  }

  forgetClient(clientId: string): Promise<number> {
    const own = [...this.entries.values()].filter(({ id }) => id.clientId === clientId);
    return Promise.resolve(own.filter(({ id }) => this.remove(id)).length);
  }

  reset(): Promise<void> {
    return Promise.resolve(this.entries.clear());
  }

  unfinished({ olderThanMs, limit, clientId, after }: UnfinishedPage): Promise<StoredOperation[]> {
    const operations = this.idleFor(olderThanMs)
      .filter(({ id }) => id.clientId === (clientId ?? id.clientId))
      .filter((operation) => !after || rankOf(operation) > rank(after.startedAt, after))
      .sort((a, b) => (rankOf(a) < rankOf(b) ? -1 : 1));
    return Promise.resolve(operations.slice(0, limit).map(snapshotOf));
  }

  takeDue({ names, idleMs, limit }: DueQuery): Promise<RecordId[]> {
    const now = Date.now();
    const turnOf = (operation: StoredOperation): number => this.putOffUntil.get(operation) ?? 0;
    const due = this.idleFor(idleMs)
      .filter((each) => each.call && names.includes(each.call.name) && turnOf(each) <= now - idleMs)
      .sort((a, b) => turnOf(a) - turnOf(b))
      .slice(0, limit);
    for (const operation of due) {
      const backOffMs = Math.min((now - +operation.steps[0].startedAt) / 2, MAX_BACK_OFF_MS);
      this.putOffUntil.set(operation, +operation.expiresAt <= now ? Infinity : now + backOffMs);
    }
    return Promise.resolve(due.map(({ id }) => id));
  }

  private idleFor(ms: number): StoredOperation[] {
    return [...this.entries.values()]
      .flatMap(({ found, operation }) => (found.state === 'unfinished' ? operation! : []))
      .filter((operation) => idleSince(operation) <= Date.now() - ms);
  }

  private lookUp(id: RecordId): Entry | undefined {
    const entry = this.entries.get(idText(id));
    return entry && entry.expiresAt > Date.now() ? entry : undefined;
  }

  private remove(id: RecordId): boolean {
    const entry = this.lookUp(id);
    return !!entry && entry.found.state !== 'in_flight' && this.entries.delete(idText(id));
  }

  private withoutKey(): Claim {
    const end = (): Promise<void> => Promise.resolve(this.locks.freeAll(end));
    const lock = (name: string): Promise<void> => this.locks.take(name, end);
    return { lock, commit: end, commitFailure: end, release: end, abandon: end };
  }

  private hold(id: RecordId, ttlMs: number, earlier?: Entry): Claim {
    const begun = earlier?.operation;
    const resumed = earlier?.found.state === 'finished' ? earlier.found.record : undefined;
    const held: Entry = {
      id,
      found: { state: 'in_flight' },
      expiresAt: Infinity,
      operation: begun,
    };
    this.entries.set(idText(id), held);
    const isHeld = (): boolean => this.entries.get(idText(id)) === held;

    const end = (found?: FoundKey): Promise<void> => {
      this.locks.freeAll(held);
      if (!isHeld()) return done();
      if (resumed && found?.state !== 'finished') this.entries.set(idText(id), earlier!);
      else if (held.operation && found?.state !== 'finished') {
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
      begun: begun && snapshotOf(begun),
      resumed,
      start: (operation, position, name) =>
        whileHeld(() => {
          held.operation ??= {
            ...operation,
            id,
            expiresAt: new Date(Date.now() + ttlMs),
            isExpired: false,
            steps: [],
          };
          held.operation.steps[position] = { name, startedAt: new Date() };
        }),
      finish: (_, position, result) =>
        whileHeld(() => {
          Object.assign(held.operation!.steps[position], { result, finishedAt: new Date() });
          this.locks.freeAll(held);
        }),
      turn: (step) =>
        whileHeld(() => {
          if (!step) return;
          const row = (held.operation!.steps[step.position] ??= {
            name: '',
            startedAt: new Date(),
          });
          Object.assign(row, { result: step.result, finishedAt: new Date() });
        }),
    };
    return {
      steps,
      lock: (name) => (isHeld() ? this.locks.take(name, held) : done()),
      commit,
      commitFailure: commit,
      release: () => end(),
      abandon: () => end({ state: 'unknown' }),
    };
  }
}
