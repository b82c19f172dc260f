import { inspect } from 'node:util';
import type { Frame } from './frame.js';
import { changedTables, namesAny, type SqlKind } from './sql-kind.js';

export interface Attempt {
  runner: object;
  /** The innermost transaction that the runner itself has open. */
  ownFrame: Frame | undefined;
  /** The innermost frame that the statement is known to belong to. */
  base: Frame;
  kind: SqlKind;
  sql: string;
  values: unknown;
}

/** A locking read outside any inner transaction, where nothing shows when its holder is done. */
interface PlainLock {
  sql: string;
  /** How many have read the rows since their table was last changed. */
  readers: number;
  /** One of several readers has written, so the others hold old values. */
  isStale: boolean;
}

export function overlap(how: string): Error {
  return new Error(
    `Two transactions of one request overlapped on its connection: ${how}. ` +
      'Use dataSource.transaction(), whose calls take turns, or await one before starting the next.',
  );
}

/** Row locks cannot keep apart work on one connection. This notices where they were relied on. */
export class OverlapGuard {
  private plainLocks?: Map<string, PlainLock>;

  /** Books a statement that is about to run in `top`, or returns why it must not. */
  admit(top: Frame, attempt: Attempt): Error | undefined {
    const { runner, ownFrame, kind } = attempt;
    if (kind === 'control') {
      return new Error(
        "A raw BEGIN, COMMIT or ROLLBACK cannot join the request's transaction. " +
          'Use dataSource.transaction() or queryRunner.startTransaction().',
      );
    }
    if (ownFrame?.kind === 'manual' && top.kind === 'manual' && top.owner !== runner) {
      return overlap('two hand-made transactions ran side by side');
    }
    if (kind === 'write') return this.admitWrite(top, attempt);
    if (kind === 'lock') this.bookLock(attempt);
    bookRead(top, attempt);
    return undefined;
  }

  private bookLock({ ownFrame, base, sql, values }: Attempt): void {
    if (ownFrame?.kind === 'manual') ownFrame.lockingReads.push(sql);
    if (base.live.kind !== 'root') return;
    const name = sql + inspect(values, { maxArrayLength: null, maxStringLength: null });
    const readers = (this.plainLocks?.get(name)?.readers ?? 0) + 1;
    (this.plainLocks ??= new Map()).set(name, { sql, readers, isStale: false });
  }

  private admitWrite(top: Frame, { runner, ownFrame, sql }: Attempt): Error | undefined {
    if (ownFrame?.lockWasBypassed) return overlap('one changed a table where the other held locks');
    top.hasWrites = true;
    if (top.kind === 'root' && !this.plainLocks) return undefined;

    const { written, overwritten } = changedTables(sql);
    for (const [name, lock] of this.plainLocks ?? []) {
      if (!namesAny(lock.sql, overwritten)) continue;
      if (lock.isStale) return overlap('two locked the same rows, and then both wrote');
      if (lock.readers > 1) Object.assign(lock, { readers: 0, isStale: true });
      else this.plainLocks!.delete(name);
    }
    for (let frame = top; frame.parent; frame = frame.parent) {
      if (frame.owner === runner) continue;
      frame.lockWasBypassed ||= frame.lockingReads.some((read) => namesAny(read, overwritten));
    }
    for (const table of written) top.writtenTables.add(table);
    // Inside a callback, plain repositories are a part of its transaction.
    top.hasForeignWrites ||=
      top.owner !== runner && (top.kind === 'manual' || ownFrame?.kind === 'manual');
    return undefined;
  }
}

/** A read from outside a savepoint sees its writes, which may yet be undone. */
function bookRead(top: Frame, { base, sql }: Attempt): void {
  let sawWrites = false;
  for (let frame = top; frame !== base.live && frame.parent; frame = frame.parent) {
    sawWrites ||= namesAny(sql, [...frame.writtenTables]);
    frame.wasReadFromOutside ||= sawWrites;
  }
}
