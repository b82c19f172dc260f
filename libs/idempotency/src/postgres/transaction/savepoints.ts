import type { Statement } from '../connection/pipeline.js';
import type { Frame } from './frame.js';
import type { LazyTransaction } from './lazy-transaction.js';

/** Past 64 savepoints that have written, a transaction slows every snapshot on the server. */
const BUDGET = 56;

/** This many calls that may have written fit between the budget and that limit, and are not counted. */
const UNCOUNTED_CALLS = 4;

/** The transaction and each open savepoint that has written hold a lock on their own id. */
const COUNT_WRITERS: Statement = [
  "SELECT count(*)::text FROM pg_locks WHERE locktype = 'transactionid' AND pid = pg_backend_pid()",
];

/** A point to go back to. Frames that are entered by the same statement share one. */
interface Mark {
  /** Absent for the `BEGIN` itself. */
  name?: string;
  hasWritten: boolean;
  spentBefore: number;
}

interface Entry {
  frame: Frame;
  /** Absent if the budget was used up. */
  mark?: Mark;
  /** The savepoint that ends with this frame. */
  own?: string;
}

/** The frames as Postgres knows them. A frame costs nothing until its first statement. */
export class Savepoints {
  private entries: Entry[] = [];
  private spent = 0;
  private calls = 0;

  constructor(private readonly transaction: LazyTransaction) {}

  /** Before a statement in `top`. `isFree`: it cannot write, or needs a savepoint at any price. */
  enter(top: Frame, isFree: boolean): void {
    if (!this.transaction.hasBegun) [this.entries, this.spent, this.calls] = [[], 0, 0];
    const fresh: Frame[] = [];
    for (let frame: Frame | undefined = top; frame && !this.entryOf(frame); frame = frame.parent) {
      fresh.unshift(frame);
    }
    let mark = this.entries.length === 0 ? this.newMark() : undefined;
    for (const frame of fresh) {
      const isOptional = frame.kind === 'save' || (frame.kind === 'statement' && !isFree);
      const own = mark || (isOptional && this.spent >= BUDGET) ? undefined : this.set(frame);
      if (own) mark = this.newMark(own);
      this.entries[frame.depth] = { frame, mark, own };
    }
  }

  /** Gives the frame a savepoint whose release ends the app's own, and its `SET TRANSACTION`. */
  enclose(frame: Frame): void {
    this.entries[frame.depth].own ??= this.set(frame);
  }

  /** Charges the budget for the outermost `count` savepoints, unless it has been already. */
  noteWrite(count = Infinity): void {
    let previous: Mark | undefined;
    for (const { mark } of this.entries) {
      if (!mark?.name || mark === previous) continue;
      if (count-- <= 0) return;
      if (!mark.hasWritten) this.spent++;
      mark.hasWritten = true;
      previous = mark;
    }
  }

  /** After a statement of which only Postgres knows whether it wrote. */
  async noteCall(): Promise<void> {
    const isUncharged = ({ mark }: Entry): boolean => !!mark?.name && !mark.hasWritten;
    if (!this.entries.some(isUncharged) || ++this.calls <= UNCOUNTED_CALLS) return;
    const [{ rows }] = await this.transaction.send([COUNT_WRITERS]);
    this.noteWrite(Number(rows[0][0]) - 1);
  }

  release(frame: Frame): void {
    if (!this.entryOf(frame)) return;
    const name = this.entries.splice(frame.depth).find(({ own }) => own)?.own;
    if (name) this.transaction.prepend([`RELEASE SAVEPOINT ${name}`]);
  }

  /** Resolves to the frame whose start it went back to: an outer one, if this had no savepoint. */
  async undo(frame: Frame): Promise<Frame> {
    if (!this.entryOf(frame)) return frame;
    let { depth } = frame;
    while (!this.entries[depth].mark) depth--;
    const [{ frame: reached, mark, own }] = this.entries.splice(depth);
    if (!mark!.name) await this.transaction.rollBack();
    else {
      mark!.hasWritten = false;
      this.spent = mark!.spentBefore;
      await this.transaction.send([[`ROLLBACK TO SAVEPOINT ${mark!.name}`]]);
      if (own === mark!.name) this.transaction.prepend([`RELEASE SAVEPOINT ${own}`]);
    }
    return reached;
  }

  private entryOf(frame: Frame): Entry | undefined {
    const entry = this.entries.at(frame.depth);
    return entry?.frame === frame && this.transaction.hasBegun ? entry : undefined;
  }

  private newMark(name?: string): Mark {
    return { name, hasWritten: false, spentBefore: this.spent };
  }

  private set({ depth }: Frame): string {
    const name = `idempotency_${depth}`;
    this.transaction.prepend([`SAVEPOINT ${name}`]);
    return name;
  }
}
