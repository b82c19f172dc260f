import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Wait } from '../transaction/hooks.js';
import type { Ask } from './catalog.js';
import type { Participant } from './participant.js';
import { type Analysis, overlaps } from './sql-analyzer.js';

/** A request that takes longer to commit must not hold up the instance. */
const TIMEOUT_MS = 1_000;

/**
 * Catches a mutex that was released just before its holder's commit: a statement waits for the
 * requests whose handler has ended, if it could see their writes. It cannot catch a holder that
 * goes on working after the mutex, or one on another instance.
 */
export class CommitBarrier {
  /** The transactions that have uncommitted writes. A busy Set would keep past ones in old space. */
  private readonly writers: Participant[] = [];

  add(writer: Participant): void {
    if (!this.writers.includes(writer)) this.writers.push(writer);
  }

  remove(writer: Participant): void {
    if (this.writers.includes(writer)) this.writers.splice(this.writers.indexOf(writer), 1);
  }

  wait(reader: Participant, statement: Analysis, ask: Ask): Wait {
    for (const writer of this.writers)
      if (isVisible(writer, reader, statement)) return this.waitForWriters(reader, statement, ask);
    return undefined;
  }

  private async waitForWriters(reader: Participant, statement: Analysis, ask: Ask): Promise<void> {
    // The handler that has just released the mutex has yet to return.
    await nextTurn();
    const due = this.writers
      .filter((writer) => isVisible(writer, reader, statement) && isDue(writer, reader, statement))
      .map((writer) => ({ writer, end: writer.ended(), deadline: writer.since + TIMEOUT_MS }));
    for (const { writer, end, deadline } of due)
      await reader.waitFor(writer, end, deadline - performance.now(), ask);
  }
}

function isVisible(writer: Participant, reader: Participant, { reads }: Analysis): boolean {
  return writer.request !== reader.request && overlaps(reads, writer.written);
}

function isDue(writer: Participant, reader: Participant, { text }: Analysis): boolean {
  // That handler may be queueing for a limiter which the reader holds. Only a read is worth the risk.
  if (!text.hasSelect && writer.waitsFor(({ stage }) => stage === 'running')) return false;
  // Interceptors that query after their handlers must not wait for each other.
  if (writer.stage === 'handler ended') return reader.stage === 'running';
  return writer.stage === 'committing';
}
