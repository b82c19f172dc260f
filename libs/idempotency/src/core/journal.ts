import { randomUUID } from 'node:crypto';
import { IdempotencyException } from './exception.js';
import type { Execution } from './execution.js';
import { stepKey } from './identity.js';
import { assertSameRequest, type Comparison } from './key-reuse.js';
import { type Call, type FinalAnswer, isNote, Notes } from './notes.js';
import type { Vault } from './sealing.js';
import type { NewRecord, Operation, RecordId, StepLog, StoredOperation } from './store.js';
import type { UnitOfWork } from './unit-of-work.js';

export interface Entry {
  /** A `failure` holds the answer to give once the undos are done. Only undos and failures follow it. */
  kind: 'step' | 'failure' | 'undo';
  name: string;
  /** What its work is given to send to another system. */
  key: string;
  /** Absent until it has finished. */
  result?: Buffer;
}

const TRY_AGAIN = Buffer.from(
  JSON.stringify(new IdempotencyException('idempotency_unavailable').getResponse()),
);

function purposeOf({ operationId }: Operation, position: number | 'call'): string {
  return `step ${operationId} ${position}`;
}

function entryOf({ operationId }: Operation, kind: Entry['kind'], name: string): Entry {
  return { kind, name, key: stepKey(kind === 'undo' ? `${operationId} undo` : operationId, name) };
}

/** What can be told of an operation's rows without opening them. */
export function entriesOf(operation: StoredOperation): Entry[] {
  let kind: Entry['kind'] = 'step';
  return operation.steps.map(({ name, result }) => {
    const entry = entryOf(operation, kind, name);
    if (!isNote(result)) return entry;
    kind = 'undo';
    return { ...entry, kind: 'failure' };
  });
}

export function openOperation(
  operation: StoredOperation,
  vault: Vault,
): { fingerprint: Buffer; entries: Entry[]; call?: Call; failure?: FinalAnswer } {
  const { id } = operation;
  const notes = new Notes(vault, id);
  const fingerprint = vault.openBytes(id, 'fingerprint', operation.fingerprint);
  const call = operation.call && notes.openCall(purposeOf(operation, 'call'), operation.call.note);
  const entries = entriesOf(operation);
  let failure: FinalAnswer | undefined;
  for (const [position, { result }] of operation.steps.entries()) {
    if (!result) continue;
    const purpose = purposeOf(operation, position);
    if (isNote(result)) failure = notes.openAnswer(purpose, result);
    entries[position].result = isNote(result) ? result : vault.openBytes(id, purpose, result);
  }
  return { fingerprint, entries, call, failure };
}

/** What all attempts of an operation have stored, opened, and the commits that add to it. */
export class Journal {
  readonly entries: Entry[] = [];
  /** Set if an earlier attempt has turned the operation backward. */
  readonly failure?: FinalAnswer;
  /** Set if the operation's method was resumed to its end, so that only its route is left to run. */
  readonly resumed?: FinalAnswer;
  /** How an earlier attempt called the operation's method. */
  readonly call?: Call;
  private operation?: Operation;
  private readonly notes: Notes;

  constructor(
    private readonly execution: Execution,
    private readonly id: RecordId,
    private readonly request: Comparison,
    readonly log: StepLog,
  ) {
    const { vault } = execution.engine;
    this.notes = new Notes(vault, id);
    if (log.resumed) {
      this.resumed = this.notes.openRecord(log.resumed);
      assertSameRequest(request, this.resumed.fingerprint);
    } else if (log.begun) {
      if (log.begun.isExpired) throw new IdempotencyException('idempotency_outcome_unknown');
      const { fingerprint, entries, failure, call } = openOperation(log.begun, vault);
      assertSameRequest(request, fingerprint, log.begun.steps[0].startedAt);
      [this.operation, this.entries, this.failure, this.call] = [log.begun, entries, failure, call];
    }
  }

  /** Commits the start of a step or an undo. The first one brings the method's call, if any. */
  async start(kind: Entry['kind'], name: string, call?: Call & { name: string }): Promise<Entry> {
    const { execution, entries } = this;
    if (!this.operation) {
      this.operation = {
        operationId: randomUUID(),
        route: execution.origin.operation,
        fingerprint: execution.engine.vault.sealBytes(
          this.id,
          'fingerprint',
          this.request.fingerprint,
        ),
      };
      const note = call && this.notes.sealCall(purposeOf(this.operation, 'call'), call);
      if (note) this.operation.call = { name: call.name, note };
    }
    await this.log.start(this.operation, entries.length, name, this.marker());
    entries.push(entryOf(this.operation, kind, name));
    return entries.at(-1)!;
  }

  /** Commits what `work` writes under `execution`, together with the bytes that it gives. */
  async perform(entry: Entry, execution: Execution, work: () => Promise<Buffer>): Promise<void> {
    const [operation, position] = [this.operation!, this.entries.indexOf(entry)];
    const perform = async (): Promise<Buffer> => {
      const result = await work();
      const sealed = execution.engine.vault.sealBytes(
        this.id,
        purposeOf(operation, position),
        result,
      );
      await this.log.finish(operation, position, sealed);
      return result;
    };
    entry.result = await (this.log.run?.(perform) ?? execution.asStep(perform));
  }

  /**
   * Ends the handler's transaction, with `failure` unless that is stored already. It takes the place
   * of the result of an entry that threw, so that an owner who lost its lock cannot finish that.
   */
  async turn(failure: FinalAnswer, keepsWrites: boolean, next?: UnitOfWork): Promise<void> {
    const [operation, entries] = [this.operation!, this.entries];
    if (failure === this.failure) return this.log.turn(undefined, false, next);
    const position = entries.length - (entries.at(-1)!.result ? 0 : 1);
    const result = this.notes.sealAnswer(purposeOf(operation, position), failure);
    await this.log.turn({ operation, position, result }, keepsWrites, next);
    entries[position] = { ...entryOf(operation, 'failure', ''), result };
  }

  /** Part of the stored format. Only a route can replay "try again"; the rest match nothing. */
  private marker(): NewRecord {
    const { engine, origin } = this.execution;
    const isReplayable = origin.source === 'http' && !engine.options.encryption;
    return {
      fingerprint: isReplayable ? this.request.fingerprint : Buffer.alloc(0),
      answer: {
        status: 503,
        headers: { 'content-type': 'application/problem+json; charset=utf-8', 'retry-after': '1' },
        body: TRY_AGAIN,
      },
    };
  }
}
