import { hash } from 'node:crypto';
import { serialize } from 'node:v8';
import { type AppQuery, copyOf } from '../connection/pipeline.js';
import { overlap } from '../transaction/commit-state.js';
import type { Frame } from '../transaction/frame.js';
import type { AppStatement } from '../transaction/hooks.js';
import type { Participant } from './participant.js';
import { type Analysis, overlaps, type Tables } from './sql-analyzer.js';
import { withoutRowLocks } from './sql-scanner.js';

/** Past this many, a write is checked against the latest locks only, or the cost would be quadratic. */
const CHECKS_IN_FULL = 2_000;
const LATEST_LOCKS = 8;

const NAMED_LOCK =
  /\bpg_(?:try_)?advisory_xact_lock\s*\(|^\s*LOCK\s(?![^]*\b(?:ROW|ACCESS\s+SHARE)\b)/i;

interface Read extends AppQuery {
  tables: Tables;
  /** After `SKIP LOCKED`, the rows that it gave. The others that it matches are not the request's. */
  locked?: string[];
}

/** What is watched for one inner transaction. */
interface Watch {
  lockingReads: Read[];
  /** Its statements that took an advisory or a table lock. */
  namedLocks: Set<string>;
  /** Other sessions' reads that may have seen its writes. */
  outsideReads: Read[];
}

/**
 * On one connection, locks and isolation do not keep a request's own sessions apart. This catches a
 * write that changes a row which a hand-made transaction has locked, and a rollback of writes that
 * were read from outside. It repeats the app's reads, without their locks, just before and just
 * after. It cannot catch a change to a row that the transaction holds only through its own update.
 */
export class RepeatedReads {
  private readonly watches = new Map<Frame, Watch>();
  private checks = 0;

  constructor(
    private readonly participant: Participant,
    /** Runs a read so that it can neither write nor lock. */
    private readonly repeat: (read: AppQuery) => Promise<unknown>,
  ) {}

  async aroundStatement<T>(
    statement: AppStatement,
    { text, reads: tables, writes }: Analysis,
    passed: Frame[],
    top: Frame,
    send: () => Promise<T>,
  ): Promise<T> {
    const { kind, own, sql, query, values, sender } = statement;
    const isWrite = kind === 'write' || kind === 'call';
    const others = top
      .downTo()
      .flatMap((frame) =>
        isWrite && frame.owner !== sender ? (this.watches.get(frame) ?? []) : [],
      );
    // A row lock keeps no insert out.
    const isBlind = text.isInsertOfValues && writes !== 'any';
    const exposed = others.flatMap((watch) => (isBlind ? [] : this.toCheck(watch, writes)));
    const before = await this.rowsOf(exposed);
    const result = await send();
    const after = await this.rowsOf(exposed);

    const name = NAMED_LOCK.test(text.code) ? `${sql} ${String(values)}` : undefined;
    const isTaken = name && others.some(({ namedLocks }) => namedLocks.has(name));
    if (isTaken || exposed.some((read, at) => hasLostRows(read, before[at], after[at])))
      this.refuse('a statement slipped past a hand-made one that held locks');

    const handMade = own?.level?.kind === 'manual' ? this.watchOf(own.level) : undefined;
    if (name) handMade?.namedLocks.add(name);
    if (!text.isOneQuery) return result;
    if (handMade && kind === 'lock') {
      const unlocked = withoutRowLocks(sql);
      handMade.lockingReads.push({
        query:
          typeof query === 'string'
            ? unlocked
            : { ...copyOf(query!), name: undefined, text: unlocked },
        values,
        tables,
        locked: /\bSKIP\s+LOCKED\b/i.test(text.code) ? digestsOf(result) : undefined,
      });
    }
    if (
      kind === 'read' &&
      overlaps(tables, this.participant.written) &&
      passed.some(({ hasWriter }) => hasWriter)
    )
      for (const frame of passed) this.watchOf(frame).outsideReads.push({ query, values, tables });
    return result;
  }

  async aroundRollback(frames: Frame[], rollBack: () => Promise<void>): Promise<void> {
    const reads = this.watches.get(frames.at(-1)!)?.outsideReads ?? [];
    const before = await this.rowsOf(reads);
    await rollBack();
    const after = await this.rowsOf(reads);
    if (String(before) !== String(after))
      this.refuse('one rolled back writes that the other had read');
  }

  private watchOf(frame: Frame): Watch {
    if (!this.watches.has(frame))
      this.watches.set(frame, { lockingReads: [], namedLocks: new Set(), outsideReads: [] });
    return this.watches.get(frame)!;
  }

  private toCheck({ lockingReads }: Watch, writes: Tables): Read[] {
    const latest = this.checks > CHECKS_IN_FULL ? lockingReads.slice(-LATEST_LOCKS) : lockingReads;
    const reads = latest.filter(({ tables }) => overlaps(tables, writes));
    this.checks += latest.length;
    return reads;
  }

  /** A read that fails now has no rows. */
  private async rowsOf(reads: Read[]): Promise<string[][]> {
    const all: string[][] = [];
    for (const read of reads) all.push(await this.repeat(read).then(digestsOf, () => []));
    return all;
  }

  private refuse(how: string): void {
    this.participant.transaction.state.refuse(overlap(how));
  }
}

/** Sorted, since without ORDER BY a write can change the order of the rows. */
function digestsOf(result: unknown): string[] {
  return (result as { rows: unknown[] }).rows.map((row) => hash('sha1', serialize(row))).sort();
}

function hasLostRows({ locked }: Read, before: string[], after: string[]): boolean {
  const [present, held] = [new Set(after), new Set(locked ?? before)];
  return before.some((row) => held.has(row) && !present.has(row));
}
