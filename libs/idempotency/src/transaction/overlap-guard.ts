import { inspect } from 'node:util';
import type { Frame } from './frame.js';
import { changesLockedTable, type SqlKind } from './sql-kind.js';

export interface Attempt {
  runner: object;
  /** The innermost transaction that the runner itself has open. */
  ownFrame: Frame | undefined;
  kind: SqlKind;
  sql: string;
  values: unknown;
}

export function overlap(how: string): Error {
  return new Error(
    `Two transactions of one request overlapped on its connection: ${how}. ` +
      'Use dataSource.transaction(), whose calls take turns, or await one before starting the next.',
  );
}

/** Row locks cannot keep apart work on one connection. This notices where they were relied on. */
export class OverlapGuard {
  private pendingLocks?: Set<string>;

  /** Books a statement that is about to run in `top`, or returns why it must not. */
  admit(top: Frame, attempt: Attempt): Error | undefined {
    const { runner, ownFrame, kind, sql } = attempt;
    if (kind === 'control') {
      return new Error(
        "A raw BEGIN, COMMIT or ROLLBACK cannot join the request's transaction. " +
          'Use dataSource.transaction() or queryRunner.startTransaction().',
      );
    }
    if (ownFrame?.kind === 'manual' && top.kind === 'manual' && top.owner !== runner) {
      return overlap('two hand-made transactions ran side by side');
    }
    if (kind === 'lock') {
      if (ownFrame?.kind === 'manual') ownFrame.lockingReads.push(sql);
      if (this.pendingLocks?.has(lockName(attempt))) return overlap('both locked the same rows');
      (this.pendingLocks ??= new Set()).add(lockName(attempt));
    }
    if (kind !== 'write') return undefined;

    if (ownFrame?.lockWasBypassed) return overlap('one changed a table where the other held locks');
    for (let frame = top; frame.parent; frame = frame.parent) {
      if (frame.owner !== runner)
        frame.lockWasBypassed ||= changesLockedTable(sql, frame.lockingReads);
    }
    top.hasWrites = true;
    // Inside a callback, plain repositories are a part of its transaction.
    top.hasForeignWrites ||=
      top.owner !== runner && (top.kind === 'manual' || ownFrame?.kind === 'manual');
    return undefined;
  }

  done(attempt: Attempt): void {
    if (attempt.kind === 'lock') this.pendingLocks?.delete(lockName(attempt));
  }
}

function lockName({ sql, values }: Attempt): string {
  return sql + inspect(values, { maxArrayLength: null, maxStringLength: null });
}
