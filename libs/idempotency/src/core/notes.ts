import type { Limits } from './limits.js';
import type { Vault } from './sealing.js';
import { type Answer, type NewRecord, type RecordId, RESUMED_STATUS } from './store.js';
import type { Setting } from './unit-of-work.js';

// Part of the stored format. A note is what the library stores for itself in place of a result or a
// body: MARK, then a line of JSON and a body, which are sealed together. Format 2 takes MARK for
// sealed bytes that it cannot open, so it answers 503 and neither runs nor replays that key.
const MARK = Buffer.from('N\x01');

/** The answer that ends an operation. */
export interface FinalAnswer extends NewRecord {
  /** Set if it is what this `@Resumable()` method gave while resuming, and no route has run. */
  method?: string;
}

/** What is needed to call a `@Resumable()` method again. */
export interface Call {
  args: Buffer;
  limits: Limits;
  settings?: readonly Setting[];
}

export function isNote(bytes: Buffer | undefined): boolean {
  return bytes?.[0] === MARK[0] && bytes[1] === MARK[1];
}

/** Writes and reads the notes of one key. `purpose` keeps one from standing in for another. */
export class Notes {
  constructor(
    private readonly vault: Vault,
    private readonly id: RecordId,
  ) {}

  sealCall(purpose: string, { args, ...head }: Call): Buffer {
    return this.seal(purpose, head, args);
  }

  openCall(purpose: string, note: Buffer): Call {
    const [head, args] = this.open<Omit<Call, 'args'>>(purpose, note);
    return { ...head, args };
  }

  sealAnswer(purpose: string, { fingerprint, method, answer }: FinalAnswer): Buffer {
    const { body, ...head } = answer;
    return this.seal(purpose, { ...head, method, hash: fingerprint.toString('hex') }, body);
  }

  openAnswer(purpose: string, note: Buffer): FinalAnswer {
    const [{ hash, method, ...head }, body] = this.open<
      Omit<Answer, 'body'> & { hash: string; method?: string }
    >(purpose, note);
    return { fingerprint: Buffer.from(hash, 'hex'), method, answer: { ...head, body } };
  }

  /** A record that format 2 would misread, such as a message's failure. */
  sealRecord(final: FinalAnswer): NewRecord {
    const status = final.method ? RESUMED_STATUS : final.answer.status;
    const body = this.sealAnswer('record', final);
    return { fingerprint: MARK, answer: { status, headers: {}, body } };
  }

  /** Opens a record of any kind. */
  openRecord(record: NewRecord): FinalAnswer {
    return record.fingerprint.equals(MARK)
      ? this.openAnswer('record', record.answer.body)
      : this.vault.open(this.id, record);
  }

  private seal(purpose: string, head: object, body: Buffer): Buffer {
    const clear = Buffer.concat([Buffer.from(`${JSON.stringify(head)}\n`), body]);
    return Buffer.concat([MARK, this.vault.sealBytes(this.id, `note ${purpose}`, clear)]);
  }

  private open<Head>(purpose: string, note: Buffer): [Head, Buffer] {
    const clear = this.vault.openBytes(this.id, `note ${purpose}`, note.subarray(MARK.length));
    const headEnd = clear.indexOf('\n');
    return [JSON.parse(clear.toString('utf8', 0, headEnd)) as Head, clear.subarray(headEnd + 1)];
  }
}
