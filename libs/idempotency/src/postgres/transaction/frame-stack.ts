import { type Deferred, deferred, LATE, within } from '../../core/async.js';
import { Frame, type FrameKind } from './frame.js';
import { rolledBack } from './stragglers.js';

/** How long a hand-made transaction may stay open after its request, for an unawaited commit. */
const MANUAL_COMMIT_GRACE_MS = 1_000;

/** How long a plain read waits for an inner transaction, which may in turn be waiting for it. */
const READ_PATIENCE_MS = 250;

/**
 * A request's open frames, and whose turn it is. They share one connection, where row locks cannot
 * keep them apart, so parallel inner transactions run one after another. It sends no SQL.
 */
export class FrameStack {
  state: 'open' | 'ending' | 'ended' | 'aborted' = 'open';
  root = new Frame('root');
  top = this.root;
  runningAttempts = 0;
  private ending?: Deferred<void>;
  private endedAt = Infinity;

  constructor(private readonly timeoutMs: number) {}

  get isOver(): boolean {
    return this.state === 'ended' || this.state === 'aborted';
  }

  /** The open frames from the innermost down to `base`, which is left out. */
  above(base?: Frame): Frame[] {
    const frames: Frame[] = [];
    for (let frame: Frame | undefined = this.top; frame && frame !== base; frame = frame.parent) {
      frames.push(frame);
    }
    return frames;
  }

  /** Where the code that began in `frame` belongs now. After the request, that is the pool. */
  homeOf(frame: Frame): Frame | 'pool' | 'rolled back' {
    let isStraggler = false;
    for (let outer: Frame | undefined = frame; outer; outer = outer.parent) {
      if (outer.state === 'open') return outer;
      isStraggler ||= outer.hasStragglers;
      if (outer.state === 'undone' && isStraggler) return this.afterRollback();
    }
    if (this.state === 'aborted') return this.afterRollback();
    return this.state === 'ended' ? 'pool' : this.root;
  }

  /**
   * Calls `action` once no exclusive frame that the caller is not part of is open, or resolves to
   * nothing if the request has ended. `mayPass` names frames that a plain read need not wait for.
   */
  inTurn<T>(
    base: Frame,
    action: (home: Frame) => T | Promise<T>,
    mayPass?: (frame: Frame, isImpatient: boolean) => boolean,
  ): T | undefined | Promise<T | undefined> {
    const home = this.homeOf(base);
    if (home === 'pool') return undefined;
    if (home === 'rolled back') throw rolledBack("The request's transaction");
    const again = (pass = mayPass): ReturnType<typeof this.inTurn<T>> =>
      this.inTurn(base, action, pass);
    if (this.state === 'ending') return (this.ending ??= deferred()).promise.then(() => again());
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
      const timer =
        mayPass && setTimeout(resume, READ_PATIENCE_MS, (frame) => mayPass(frame, true));
      (home.waiting ??= new Set()).add(resume);
    });
  }

  /** Must be called in turn. */
  push(kind: FrameKind, owner?: object): Frame {
    return (this.top = new Frame(kind, this.top, owner));
  }

  /** Closes `frame` and the frames above it, and returns them. Call `resume` afterwards. */
  pop(frame: Frame, how: 'released' | 'undone'): Frame[] {
    const frames = this.above(frame.parent);
    for (const each of frames) {
      if (how === 'released' && each.parent) each.release();
      else each.close(how);
    }
    this.top = frame.parent ?? (this.isOver ? frame : (this.root = new Frame('root')));
    return frames;
  }

  /** Lets those go on who waited in the closed frames, and then as many as have their turn. */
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
    const home = this.homeOf(caller);
    const base = typeof home === 'string' ? this.root : home;
    return this.above(base).find(({ kind }) => kind !== 'attempt');
  }

  /** Lets unawaited work reach a point where it can be committed. `caller` may stay open. */
  async settle(caller: Frame): Promise<void> {
    for (let frame; !this.isOver && (frame = this.unsettled(caller));) {
      if (frame.isExclusive) await frame.closed();
      else if (this.runningAttempts > 0 && caller.kind !== 'step') return;
      else if ((await within(MANUAL_COMMIT_GRACE_MS, frame.closed())) === LATE) {
        throw new Error('A hand-made transaction was never committed or rolled back.');
      }
    }
  }

  end(state: 'ended' | 'aborted'): void {
    if (this.isOver) return;
    this.state = state;
    this.endedAt = performance.now();
    const frames = this.pop(this.root, state === 'ended' ? 'released' : 'undone');
    this.ending?.resolve();
    this.resume(frames);
    for (const frame of frames) frame.announce(state === 'ended');
  }

  /** Timers and listeners inherit a request's context for good, so a rollback stops mattering. */
  private afterRollback(): 'pool' | 'rolled back' {
    const isLongAgo = performance.now() - this.endedAt > this.timeoutMs;
    return isLongAgo && this.runningAttempts === 0 ? 'pool' : 'rolled back';
  }
}
