import { LATE, within } from '../../core/async.js';
import { IdempotencyException } from '../../core/exception.js';
import type { Frame } from '../transaction/frame.js';

/** The woken request may hold a lock that its waker needs, and nothing would see that deadlock. */
const PATIENCE_MS = 5_000;

/** A commit that takes longer may be waiting for the reader, and must not hold up the instance. */
const COMMIT_PATIENCE_MS = 1_000;

const WRITTEN_TABLE =
  /\b(?:INSERT\s+INTO|(?<!(?:FOR|KEY)\s)UPDATE|DELETE\s+FROM)\s+(?:"?\w+"?\.)?"?(\w+)/i;

/** A transaction that has uncommitted writes. */
export interface Waker {
  /** The same for all the transactions of one request. */
  readonly request: object;
  /** The tables that it has written to since its last commit. Kept by `HandOver`. */
  writtenTables?: Set<string>;
  onEnd(frame: Frame, listener: (committed: boolean) => void): void;
}

/**
 * Tells who woke whom. A mutex or a queue that a handler releases has not waited for its commit.
 * Node runs one thing at a time, so a request that acts in the same run of promises as another's
 * statement was answered has been woken by that one, and may depend on what it wrote.
 */
export class HandOver {
  private answered?: { waker: Waker; frame: Frame };
  private readonly commits = new Map<Promise<void>, { tables: string[]; until: number }>();
  private readonly clear = (): void => (this.answered = undefined);

  /** Called from a promise, so the tick comes after all the promises that follow from it. */
  noteAnswer(waker: Waker, frame: Frame): void {
    if (!this.answered) process.nextTick(this.clear);
    this.answered = { waker, frame };
  }

  /** Returns nothing if `request` depends on no other. Rejects if that one's work is not kept. */
  wait(request: object, patienceMs = PATIENCE_MS): Promise<void> | undefined {
    if (!this.answered || this.answered.waker.request === request) return undefined;
    const { waker, frame } = this.answered;
    const ending = new Promise<boolean>((resolve) => waker.onEnd(frame, resolve));
    return within(patienceMs, ending).then((fate) => {
      if (fate === true) return;
      const what = fate === LATE ? `was not committed within ${patienceMs} ms` : 'was rolled back';
      const reason = `A shared lock or queue woke this request after another's work, which ${what}.`;
      throw new IdempotencyException('idempotency_unavailable', reason);
    });
  }

  /**
   * A mutex that is free again wakes nobody, though its last holder may still be committing. So a
   * read waits for the commits under way that wrote to a table which it names.
   */
  beforeStatement(sender: Waker, sql: string): Promise<unknown> | undefined {
    const table = WRITTEN_TABLE.exec(sql)?.[1].toLowerCase();
    if (table) (sender.writtenTables ??= new Set()).add(table);
    if (table || this.commits.size === 0) return undefined;
    const [text, now] = [sql.toLowerCase(), performance.now()];
    const awaited = [...this.commits].flatMap(([commit, { tables, until }]) =>
      until > now && tables.some((name) => text.includes(name)) ? commit : [],
    );
    return awaited.length ? within(COMMIT_PATIENCE_MS, Promise.allSettled(awaited)) : undefined;
  }

  noteCommit(sender: Waker, commit: Promise<void>): void {
    if (!sender.writtenTables) return;
    const tables = [...sender.writtenTables];
    sender.writtenTables = undefined;
    this.commits.set(commit, { tables, until: performance.now() + COMMIT_PATIENCE_MS });
    const forget = (): boolean => this.commits.delete(commit);
    commit.then(forget, forget);
  }
}
