import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Wait } from '../transaction/hooks.js';
import type { Ask } from './catalog.js';
import type { Participant } from './participant.js';
import { overlaps, type Tables } from './sql-analyzer.js';

/** A request that takes longer to commit must not hold up the instance. */
const TIMEOUT_MS = 1_000;

/** How near a transaction is to its commit, and since when. */
export interface Progress {
  stage: 'running' | 'handler ended' | 'committing';
  since: number;
}

/**
 * Catches a mutex that was released just before its holder's commit: a statement waits for the
 * requests whose handler has ended, if it could see their writes. It cannot catch a holder that
 * goes on working after the mutex, or one on another instance.
 */
export class CommitBarrier {
  private readonly writers = new Map<Participant, Progress>();

  /** The writer keeps `progress` up to date. */
  add(writer: Participant, progress: Progress): void {
    this.writers.set(writer, progress);
  }

  remove(writer: Participant): void {
    this.writers.delete(writer);
  }

  wait(reader: Participant, own: Progress, reads: Tables, ask: Ask): Wait {
    if (reads.length === 0) return undefined;
    for (const writer of this.writers.keys())
      if (isVisible(writer, reader, reads)) return this.waitForWriters(reader, own, reads, ask);
    return undefined;
  }

  private async waitForWriters(
    reader: Participant,
    own: Progress,
    reads: Tables,
    ask: Ask,
  ): Promise<void> {
    // The handler that has just released the mutex has yet to return.
    await nextTurn();
    // Interceptors that query after their handlers must not wait for each other.
    const isDue = ({ stage }: Progress): boolean =>
      stage === 'committing' || (stage === 'handler ended' && own.stage === 'running');
    const due = [...this.writers]
      .filter(([writer, progress]) => isDue(progress) && isVisible(writer, reader, reads))
      .map(([writer, { since }]) => ({
        writer,
        end: writer.ended(),
        deadline: since + TIMEOUT_MS,
      }));
    for (const { writer, end, deadline } of due)
      await reader.waitFor(writer, end, deadline - performance.now(), ask);
  }
}

function isVisible(writer: Participant, reader: Participant, reads: Tables): boolean {
  return writer.request !== reader.request && overlaps(reads, writer.written);
}
