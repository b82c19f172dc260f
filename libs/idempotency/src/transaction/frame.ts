import { deferred, type Deferred } from '../core/async.js';
import type { RequestTransaction } from './request-transaction.js';

/** A query runner, as far as the transaction needs to know it. */
export interface Member {
  announce(event: 'Commit' | 'Rollback', when: 'Before' | 'After'): Promise<void>;
}

/**
 * - `root`: the request's transaction itself.
 * - `scoped`: opened around a callback, so the async context tells its statements from others'.
 * - `manual`: opened by `startTransaction()`. A statement from another runner may be a part of it
 *   or a parallel neighbour; nothing tells which.
 */
export type FrameKind = 'root' | 'scoped' | 'manual';

/** The request's transaction, or one savepoint in it. */
export class Frame {
  state: 'open' | 'released' | 'undone' = 'open';
  /** Runners whose subscribers are waiting to hear this frame's fate. */
  readonly members = new Set<Member>();
  readonly afterCommit: (() => void)[] = [];
  hasWrites = false;
  readonly writtenTables = new Set<string>();
  wasReadFromOutside = false;
  /** It holds a write that its rollback has no right to undo. */
  hasForeignWrites = false;
  /** The owner's `SELECT … FOR UPDATE`s, which cannot hold off others on the same connection. */
  readonly lockingReads: string[] = [];
  lockWasBypassed = false;
  private closing?: Deferred<void>;

  constructor(
    readonly transaction: RequestTransaction,
    readonly kind: FrameKind,
    readonly parent?: Frame,
    readonly owner?: object,
  ) {}

  get depth(): number {
    return this.parent ? this.parent.depth + 1 : 0;
  }

  get savepoint(): string {
    return `idempotency_${this.depth}`;
  }

  /** Where this frame's work lives now: a released savepoint has become part of its parent. */
  get live(): Frame {
    return this.state === 'released' && this.parent ? this.parent.live : this;
  }

  closed(): Promise<void> {
    return this.state === 'open' ? (this.closing ??= deferred()).promise : Promise.resolve();
  }

  close(state: 'released' | 'undone'): void {
    this.state = state;
    this.closing?.resolve();
    const { parent } = this;
    if (state === 'undone' || !parent) return;
    for (const member of this.members) parent.members.add(member);
    parent.afterCommit.push(...this.afterCommit);
    parent.hasWrites ||= this.hasWrites;
    for (const table of this.writtenTables) parent.writtenTables.add(table);
    if (parent.kind === 'manual') {
      parent.hasForeignWrites ||=
        this.owner === parent.owner ? this.hasForeignWrites : this.hasWrites;
    }
  }
}
