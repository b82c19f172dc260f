import { type Deferred, deferred } from '../../core/async.js';
import type { EndListener } from '../../core/unit-of-work.js';

export type FrameKind =
  /** The request's transaction itself. */
  | 'root'
  /** One try of the handler. */
  | 'attempt'
  | 'step'
  /** A nested `run()`. */
  | 'run'
  /** The transaction of a `save()`, or around a callback: the async context tells its statements. */
  | 'save'
  | 'callback'
  /** Begun and ended by hand. Other sessions' statements run inside it, and do not wait for it. */
  | 'manual'
  | 'statement';

/** Stands for the writers of a frame that has had several. */
const SEVERAL = {};

/** A stretch of a request's work that can be undone by itself. */
export class Frame {
  state: 'open' | 'released' | 'undone' = 'open';
  readonly depth: number;
  /** The inner transaction whose end is the end of a `SET LOCAL` made here. */
  readonly level: Frame | undefined;
  /** The app sets savepoints of its own in it. */
  hasSavepoints = false;
  /** The number of its first statement that may have written or locked, its inner frames included. */
  firstWrite = Infinity;
  /** Work that belongs here, and waits for an inner frame to close. */
  waiting?: Set<() => void>;
  private writer?: object;
  private listeners?: EndListener[];
  private closing?: Deferred<void>;

  constructor(
    readonly kind: FrameKind,
    readonly parent?: Frame,
    /** The session that has begun it. */
    readonly owner?: object,
  ) {
    this.depth = parent ? parent.depth + 1 : 0;
    let outer = parent;
    while (outer && outer.owner !== owner) outer = outer.parent;
    this.level = owner ? (outer?.level ?? this) : parent?.level;
  }

  /** Others wait for their turn while it is open. */
  get isExclusive(): boolean {
    return this.kind !== 'attempt' && this.kind !== 'manual';
  }

  /** Another session's write in it would have had a transaction of its own, and must not be undone. */
  get mayUndoOnlyOwnWrites(): boolean {
    return this.kind === 'manual' || this.kind === 'save';
  }

  /** What its code does after it is undone must not be kept either. */
  get undoesLateWork(): boolean {
    return this.kind === 'attempt' || this.kind === 'step' || this.kind === 'run';
  }

  get hasWritten(): boolean {
    return this.firstWrite < Infinity;
  }

  /** It has done more than take locks. */
  get hasWriter(): boolean {
    return !!this.writer;
  }

  /** This frame and those around it, down to `base`, which is left out. */
  downTo(base?: Frame): Frame[] {
    const frames: Frame[] = this === base ? [] : [this];
    for (let frame; (frame = frames.at(-1)?.parent) && frame !== base;) frames.push(frame);
    return frames;
  }

  hasWriterOtherThan(owner: object | undefined): boolean {
    return !!this.writer && this.writer !== owner;
  }

  noteWrite(number: number, writer: object | undefined): void {
    this.firstWrite = Math.min(this.firstWrite, number);
    if (writer) this.writer = this.hasWriterOtherThan(writer) ? SEVERAL : writer;
  }

  onEnd(listener: EndListener): void {
    (this.listeners ??= []).push(listener);
  }

  closed(): Promise<void> {
    return this.state === 'open' ? (this.closing ??= deferred()).promise : Promise.resolve();
  }

  /** Its work becomes a part of its parent's. */
  release(): void {
    const parent = this.parent!;
    parent.noteWrite(this.firstWrite, this.writer);
    this.passListenersTo(parent);
    this.close('released');
  }

  /** Also for a commit that is on its way, which keeps the writes even if this frame is then undone. */
  passListenersTo(heir: Frame): void {
    for (const listener of this.listeners ?? []) heir.onEnd(listener);
    this.listeners = undefined;
  }

  /** What it has written is in the database. Those who listen may be told later. */
  markCommitted(): void {
    this.firstWrite = Infinity;
    this.writer = undefined;
  }

  close(state: 'released' | 'undone'): void {
    this.state = state;
    this.closing?.resolve();
  }

  announce(committed: boolean): void {
    for (const listener of this.listeners?.splice(0) ?? [])
      listener(committed, this.kind === 'step');
  }
}
