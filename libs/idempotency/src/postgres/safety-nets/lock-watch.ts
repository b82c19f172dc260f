import type { Frame } from '../transaction/frame.js';
import type { AppQuery } from '../connection/pipeline.js';
import { haveLostRows, readAgain } from './readings.js';
import type { AppStatement } from '../transaction/statement-runner.js';
import type { LazyTransaction } from '../transaction/lazy-transaction.js';

/** Past this many, a write is checked against the latest locks only, or the cost would be quadratic. */
const CHECKS_IN_FULL = 2_000;
const LATEST_LOCKS = 8;

const NAMED_LOCK =
  /\bpg_(?:try_)?advisory_xact_lock\s*\(|^\s*LOCK\s(?![^]*\b(?:ROW|ACCESS\s+SHARE)\b)/i;

/** The locks of one hand-made transaction. */
interface Held {
  lockingReads: AppQuery[];
  /** The statements that took an advisory or a table lock. */
  named: Set<string>;
}

/**
 * Other runners cannot be made to wait for a hand-made transaction, which may be waiting for them,
 * and on one connection its locks do not hold them off. This tells when one has slipped past.
 */
export class LockWatch {
  private readonly held = new Map<Frame, Held>();
  private checks = 0;

  constructor(
    private readonly transaction: LazyTransaction,
    private readonly onBypass: () => void,
  ) {}

  /** Calls `send`, which runs the statement in `top`. */
  async around(
    top: Frame,
    statement: AppStatement,
    send: () => Promise<unknown>,
  ): Promise<unknown> {
    const { transaction } = this;
    const { kind, own, sql, query, values } = statement;
    const others = kind === 'write' ? this.heldByOthers(top, statement) : [];
    const handMade = own?.level?.kind === 'manual' ? own.level : undefined;
    if (others.length === 0 && !handMade) return send();

    const name = NAMED_LOCK.test(sql) ? `${sql} ${String(values)}` : undefined;
    const before = await readAgain(
      transaction,
      others.flatMap((held) => this.toCheck(held)),
    );
    const result = await send();
    const isTaken = name && others.some(({ named }) => named.has(name));
    if (isTaken || (await haveLostRows(transaction, before))) this.onBypass();
    if (handMade && name) this.heldBy(handMade).named.add(name);
    if (handMade && kind === 'lock') this.heldBy(handMade).lockingReads.push({ query, values });
    return result;
  }

  private heldBy(frame: Frame): Held {
    if (!this.held.has(frame)) this.held.set(frame, { lockingReads: [], named: new Set() });
    return this.held.get(frame)!;
  }

  private heldByOthers(top: Frame, { sender }: AppStatement): Held[] {
    const others: Held[] = [];
    for (let frame: Frame | undefined = top; frame; frame = frame.parent) {
      if (frame.owner !== sender && this.held.has(frame)) others.push(this.heldBy(frame));
    }
    return others;
  }

  private toCheck({ lockingReads }: Held): AppQuery[] {
    this.checks += lockingReads.length;
    return this.checks > CHECKS_IN_FULL ? lockingReads.slice(-LATEST_LOCKS) : lockingReads;
  }
}
