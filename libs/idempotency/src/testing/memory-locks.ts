import { type Deferred, deferred } from '../core/async.js';

/** What `lock()` takes on `MemoryStore`. An owner may take one name twice, as on Postgres. */
export class MemoryLocks {
  private readonly held = new Map<string, { owner: object; freed: Deferred<void> }>();

  async take(name: string, owner: object): Promise<void> {
    for (let lock; (lock = this.held.get(name)); await lock.freed.promise)
      if (lock.owner === owner) return;
    this.held.set(name, { owner, freed: deferred() });
  }

  freeAll(owner: object): void {
    for (const [name, lock] of this.held) {
      if (lock.owner !== owner) continue;
      this.held.delete(name);
      lock.freed.resolve();
    }
  }
}
