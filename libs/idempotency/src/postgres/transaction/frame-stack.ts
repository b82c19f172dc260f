import { Activity, type Deferred, deferred, LATE, within } from '../../core/async.js';
import type { EndListener } from '../../core/unit-of-work.js';
import { Frame, type FrameKind } from './frame.js';

/** How long a commit waits for a frame that may never close, such as a hand-made transaction's. */
const GRACE_MS = 1_000;

/** How long a plain read waits for an inner transaction, which may in turn be waiting for it. */
const READ_TIMEOUT_MS = 250;

/** Where code belongs: in an open frame, or after one that has ended in one of these ways. */
export type Home =
  | Frame
  | 'committed'
  | 'rolled back'
  /** Timers and listeners inherit a request's context for good, so a rollback stops mattering. */
  | 'rolled back long ago';

/**
 * A request's open frames, and whose turn it is. They share one connection, where row locks cannot
 * keep them apart, so parallel inner transactions run one after another. It sends no SQL.
 */
export class FrameStack {
  /** The tries of the handler that have not ended, even if their frames have. */
  readonly attempts = new Activity();
  private state: 'open' | 'closed' | 'committed' | 'rolled back' = 'open';
  private rootFrame = new Frame('root');
  private topFrame = this.rootFrame;
  private committingStep?: Frame;
  private ending?: Deferred<void>;
  private endedAt = Infinity;

  constructor(private readonly timeoutMs: number) {}

  get root(): Frame {
    return this.rootFrame;
  }

  get top(): Frame {
    return this.topFrame;
  }

  /** The last commit is near, and new work waits for it. */
  get isClosed(): boolean {
    return this.state === 'closed';
  }

  get isOver(): boolean {
    return this.state === 'committed' || this.state === 'rolled back';
  }

  /** The open frames from the innermost down to `base`, which is left out. */
  above(base?: Frame): Frame[] {
    return this.top.downTo(base);
  }

  /** Where the code that began in `frame` belongs now. */
  homeOf(frame: Frame): Home {
    let isLate = false;
    for (let outer: Frame | undefined = frame; outer; outer = outer.parent) {
      if (outer.state === 'open') return outer;
      if (outer.state === 'released' && outer.kind === 'step') return 'committed';
      isLate ||= outer.undoesLateWork;
      if (outer.state === 'undone' && isLate) return this.afterRollback();
    }
    if (this.state === 'rolled back') return this.afterRollback();
    return this.state === 'committed' ? 'committed' : this.root;
  }

  /** Tells the fate of what `frame` writes, once that is known. */
  onEnd(frame: Frame, listener: EndListener): void {
    const home = this.homeOf(frame);
    if (typeof home === 'string') listener(home === 'committed');
    else home.onEnd(listener);
  }

  /**
   * Calls `action` once no exclusive frame that the caller is not part of is open, or resolves to
   * nothing if the caller has no home left. `mayPass` names frames that a read need not wait for.
   */
  inTurn<T>(
    base: Frame,
    action: (home: Frame) => T | Promise<T>,
    mayPass?: (frame: Frame, hasWaited: boolean) => boolean,
  ): T | undefined | Promise<T | undefined> {
    const home = this.homeOf(base);
    if (typeof home === 'string') return undefined;
    const again = (pass = mayPass): ReturnType<typeof this.inTurn<T>> =>
      this.inTurn(base, action, pass);
    if (this.isClosed) return (this.ending ??= deferred()).promise.then(() => again());
    if (this.committingStep?.state === 'open')
      return this.committingStep.closed().then(() => again());
    const blocks = (frame: Frame): boolean => frame.isExclusive && !mayPass?.(frame, false);
    if (this.top === home || !this.above(home).some(blocks)) return action(home);

    return new Promise((resolve, reject: (error: Error) => void) => {
      const resume = (pass = mayPass): void => {
        clearTimeout(timer);
        home.waiting!.delete(resume);
        try {
          resolve(again(pass));
        } catch (error) {
          reject(error as Error);
        }
      };
      const timer = mayPass && setTimeout(resume, READ_TIMEOUT_MS, (frame) => mayPass(frame, true));
      (home.waiting ??= new Set()).add(resume);
    });
  }

  /** Must be called in turn. */
  push(kind: FrameKind, owner?: object): Frame {
    return (this.topFrame = new Frame(kind, this.top, owner));
  }

  /** Closes `frame` and the frames above it, and returns them. Call `resume` afterwards. */
  pop(frame: Frame, how: 'released' | 'undone'): Frame[] {
    const frames = this.above(frame.parent);
    for (const each of frames) {
      if (how === 'released' && each.parent) each.release();
      else each.close(how);
    }
    this.topFrame = frame.parent ?? (this.isOver ? frame : (this.rootFrame = new Frame('root')));
    return frames;
  }

  /** Wakes the work that waited in the closed frames, and then as much as has its turn. */
  resume(closed: Frame[]): void {
    for (const { waiting } of closed) for (const resume of [...(waiting ?? [])]) resume();
    if (this.state !== 'open') return;
    for (let frame: Frame | undefined = this.top; frame; frame = frame.parent) {
      for (const resume of frame.waiting ?? []) {
        if (this.above(frame).some(({ isExclusive }) => isExclusive)) return;
        resume();
      }
      if (frame.isExclusive) return;
    }
  }

  /** The innermost inner transaction that must end before the commit. */
  unsettled(caller: Frame): Frame | undefined {
    if (this.state !== 'open') return undefined;
    const home = this.homeOf(caller);
    const base = typeof home === 'string' ? this.root : home;
    return this.above(base).find(({ kind }) => kind !== 'attempt');
  }

  /** Lets unawaited work reach a point where it can be committed. `caller` may stay open. */
  async settle(caller: Frame): Promise<void> {
    for (let frame; (frame = this.unsettled(caller));) {
      if (frame.isExclusive) await frame.closed();
      else if (!this.attempts.isIdle && caller.kind !== 'step') return;
      else if (!(await this.closesInTime(frame))) {
        throw new Error('A hand-made transaction was never committed or rolled back.');
      }
    }
  }

  async closesInTime(frame: Frame): Promise<boolean> {
    return (await within(GRACE_MS, frame.closed())) !== LATE;
  }

  /** What starts from now on is no part of the last commit, or of this step's, and waits for it. */
  close(step?: Frame): void {
    if (step) this.committingStep = step;
    else if (this.state === 'open') this.state = 'closed';
  }

  end(state: 'committed' | 'rolled back'): void {
    if (this.isOver) return;
    this.state = state;
    this.endedAt = performance.now();
    const frames = this.pop(this.root, state === 'committed' ? 'released' : 'undone');
    this.ending?.resolve();
    this.resume(frames);
    for (const frame of frames) frame.announce(state === 'committed');
  }

  private afterRollback(): Home {
    const isLongAgo = performance.now() - this.endedAt > this.timeoutMs;
    return isLongAgo && this.attempts.isIdle ? 'rolled back long ago' : 'rolled back';
  }
}
