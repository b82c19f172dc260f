import { type Deferred, deferred, LATE, within } from '../../core/async.js';
import type { Statement } from '../connection/pipeline.js';
import type { RequestTransaction } from '../transaction/request-transaction.js';
import type { Ask } from './catalog.js';
import type { Tables } from './sql-analyzer.js';

const DEADLOCK_CHECK_MS = 50;

const BLOCKS_ANOTHER: Statement = [
  `SELECT EXISTS (SELECT FROM pg_locks
     WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))::text`,
];

/** How near a transaction is to its commit. */
type Stage = 'running' | 'handler ended' | 'committing';

/** A transaction as other requests see it, and its waits for theirs. */
export class Participant {
  /** The request's own transaction, which may be this one. */
  readonly request: Participant;
  private current: Stage = 'running';
  private reachedAt = 0;
  private tables: Tables = [];
  private ending?: Deferred<void>;
  /** Kept by `request`, for all its transactions. */
  private awaited?: Participant[];

  constructor(
    readonly transaction: RequestTransaction,
    parent: Participant | undefined,
  ) {
    this.request = parent?.request ?? this;
  }

  /** The tables in which it has uncommitted writes. */
  get written(): Tables {
    return this.tables;
  }

  get stage(): Stage {
    return this.current;
  }

  /** When it reached that stage. */
  get since(): number {
    return this.reachedAt;
  }

  advance(stage: Stage): void {
    this.current = stage;
    if (stage !== 'running') this.reachedAt = performance.now();
  }

  noteWrite(tables: Tables): void {
    const known = this.tables;
    if (known === 'any' || tables === 'any') this.tables = 'any';
    else this.tables = [...known, ...tables.filter((table) => !known.includes(table))];
  }

  noteEnd(): void {
    this.tables = [];
    this.ending?.resolve();
    this.ending = undefined;
  }

  /** Resolves at its next commit or rollback. */
  ended(): Promise<void> {
    return (this.ending ??= deferred()).promise;
  }

  /**
   * Waits for an event of `other`, and resolves to false if `timeoutMs` passes first. It stops early
   * where `other` may be waiting for this request, since Postgres would not see that deadlock.
   */
  async waitFor(
    other: Participant,
    event: Promise<unknown>,
    timeoutMs: number,
    ask: Ask,
  ): Promise<boolean> {
    if (other.waitsFor((request) => request === this.request)) return true;
    const awaited = (this.request.awaited ??= []);
    const deadline = performance.now() + timeoutMs;
    awaited.push(other.request);
    try {
      for (let leftMs; (leftMs = deadline - performance.now()) > 0;) {
        if ((await within(Math.min(leftMs, DEADLOCK_CHECK_MS), event)) !== LATE) return true;
        if (!other.transaction.lazy.isBusy || !this.transaction.lazy.hasBegun) continue;
        if ((await ask([BLOCKS_ANOTHER]))[0].rows[0][0] === 'true') return true;
      }
      return false;
    } finally {
      awaited.splice(awaited.indexOf(other.request), 1);
    }
  }

  /** Whether its request is waiting, directly or not, for one that matches. */
  waitsFor(matches: (request: Participant) => boolean): boolean {
    return !!this.request.awaited?.some((other) => matches(other) || other.waitsFor(matches));
  }
}
