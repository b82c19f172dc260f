import { messageOf, unavailable } from '../../core/exception.js';
import { isTransient, READ_ONLY, sqlState } from '../errors.js';
import { Frame } from './frame.js';
import { type FunctionCatalog, SessionState } from '../safety-nets/session-state.js';
import { LockWatch } from '../safety-nets/lock-watch.js';
import type { AppQuery } from '../connection/pipeline.js';
import { readingOf } from '../safety-nets/readings.js';
import { Savepoints } from './savepoints.js';
import type { SqlKind } from '../safety-nets/sql-kind.js';
import type { LazyTransaction } from './lazy-transaction.js';

export interface AppStatement extends AppQuery {
  sql: string;
  kind: SqlKind;
  /** The query runner that sends it, and the inner transaction which that runner has open. */
  sender: object;
  own?: Frame;
}

export function overlap(how: string): Error {
  return new Error(
    `Inner transactions overlapped: ${how}. They share the request's connection, where locks ` +
      'cannot keep them apart. Use dataSource.transaction(), whose calls take turns.',
  );
}

/** Runs the app's statements so that one which fails undoes only what it would have on the pool. */
export class StatementRunner {
  readonly savepoints: Savepoints;
  readonly local: SessionState;
  /** Counts the statements that may have written or locked. */
  writes = 0;
  /** The app's latest statement failed for a reason that can pass. */
  endsInFault = false;
  /** A failure that forbids the commit, even if the handler catches it. */
  defect?: Error;
  private readonly locks: LockWatch;
  private askedForReadOnly = false;

  constructor(
    private readonly transaction: LazyTransaction,
    catalog: FunctionCatalog,
  ) {
    this.savepoints = new Savepoints(transaction);
    this.locks = new LockWatch(transaction, () => {
      this.markRollbackOnly(overlap('a statement slipped past a hand-made one that held locks'));
    });
    const query = async (text: string, values: string[] = []): Promise<(string | null)[][]> =>
      (await transaction.send([[text, ...values]]))[0].rows;
    this.local = new SessionState({ query }, catalog);
  }

  markRollbackOnly(defect: Error): Error {
    this.defect ??= defect;
    return defect;
  }

  isFault(error: unknown): boolean {
    return isTransient(error) || (sqlState(error) === READ_ONLY && !this.askedForReadOnly);
  }

  /** In the queue, and connected. `home` is where the caller belongs, and `top` where this runs. */
  async run(home: Frame, top: Frame, statement: AppStatement): Promise<unknown> {
    const { savepoints, transaction } = this;
    const { kind, own, sql } = statement;
    const passed = this.admit(home, top, statement);
    // In a transaction of the sender's, Postgres's own rule holds: an error dooms that transaction.
    const isGuarded = kind !== 'savepoint' && (!own || own.hasSavepoints);
    const guard = isGuarded ? new Frame('statement', top) : undefined;
    savepoints.enter(guard ?? top, kind === 'read' || kind === 'setting' || !!own);
    if (kind === 'savepoint') {
      savepoints.enclose(top);
      if (/\bREAD\s+ONLY\b/i.test(sql)) this.askedForReadOnly = true;
      else (own ?? top).hasSavepoints = true;
    }
    try {
      const result = await this.locks.around(top, statement, () =>
        SessionState.mayConcern(sql)
          ? this.runWithLocalState(top, statement)
          : transaction.run(statement),
      );
      this.note(top, passed, statement, result);
      if (guard) savepoints.release(guard);
      return result;
    } catch (error) {
      this.endsInFault = this.isFault(error);
      if (sqlState(error)) {
        if (!guard && own) own.isAborted = true;
        else if (!guard) top.defect = error as Error;
        await this.undo(guard ?? own ?? top, error);
      } else if (guard) savepoints.release(guard);
      throw error;
    }
  }

  noteWrite(top: Frame, writer: object | undefined): void {
    this.savepoints.noteWrite();
    top.noteWrite(++this.writes, writer);
  }

  /** In the queue. Never rejects. */
  async undo(frame: Frame, cause: unknown): Promise<void> {
    try {
      const reached = await this.savepoints.undo(frame);
      if (reached === frame) return;
      reached.defect ??= tooManySavepoints(cause);
      // Code that catches the failure of that inner transaction would take it for one of its own.
      if (reached.owner) this.markRollbackOnly(reached.defect);
    } catch (error) {
      this.transaction.lose(unavailable('A rollback failed', error));
    }
  }

  /** Returns the frames that the statement runs in without being a part of them. */
  private admit(home: Frame, top: Frame, { kind, own }: AppStatement): Frame[] {
    if (own?.isAborted) throw inFailedTransaction();
    const passed: Frame[] = [];
    for (let frame: Frame | undefined = top; frame; frame = frame.parent) {
      if (frame.defect) throw frame.defect;
      const isOthers = frame.depth > home.depth && frame.kind !== 'attempt';
      if (isOthers && (!own || frame.owner !== own.owner)) passed.push(frame);
    }
    if (own && kind !== 'read' && passed.length > 0) {
      throw this.markRollbackOnly(overlap('two hand-made ones ran side by side'));
    }
    return passed;
  }

  private async runWithLocalState(top: Frame, statement: AppStatement): Promise<unknown> {
    const { local, transaction } = this;
    const { sql, own, query } = statement;
    const values = (statement.values ?? (query as { values?: unknown }).values) as unknown[];
    await local.before(sql, values, own ?? top);
    transaction.hasSessionState = local.changedSession;
    const result = await transaction.run(statement);
    await local.after(own ?? top);
    return result;
  }

  private note(top: Frame, passed: Frame[], statement: AppStatement, result: unknown): void {
    const { kind, sender } = statement;
    this.endsInFault = false;
    if (kind === 'write' || kind === 'lock')
      this.noteWrite(top, kind === 'write' ? sender : undefined);
    if (kind !== 'read' || !passed.some(({ hasWritten }) => hasWritten)) return;
    const reading = readingOf(statement, result);
    for (const frame of passed) (frame.outsideReads ??= []).push(reading);
  }
}

/** What Postgres would say. The frame has been rolled back, so that other runners can go on. */
export function inFailedTransaction(): Error {
  const message = 'current transaction is aborted, commands ignored until end of transaction block';
  return Object.assign(new Error(message), { code: '25P02' });
}

function tooManySavepoints(cause: unknown): Error {
  return new Error(
    `A failure could not be undone by itself, because the request had used up its savepoints: ` +
      `${messageOf(cause)}. To catch it and go on, give that work a dataSource.transaction() of its own.`,
    { cause },
  );
}
