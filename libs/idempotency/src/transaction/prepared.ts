import type { PgClient } from './pg.js';

/** A plan made while the table was tiny scans all of it, so plans are made anew this often. */
const BATCHES_PER_PLAN = 200;

/** Someone ran `DISCARD ALL` or `DEALLOCATE`. */
export const STATEMENT_IS_GONE = '26000';

const byClient = new WeakMap<PgClient, PreparedStatements>();

/** Saves Postgres from planning the library's statements for every request, where that is safe. */
export class PreparedStatements {
  /** Unknown until the connection's first batch. Behind a pooler, statements stay unnamed. */
  isDirect?: boolean;
  private readonly names = new Map<string, string>();
  private batches = 0;

  static of(client: PgClient): PreparedStatements {
    if (!byClient.has(client)) byClient.set(client, new PreparedStatements());
    return byClient.get(client)!;
  }

  /** The statement's name on the server, and whether it must be parsed under that name first. */
  nameOf(text: string): [name: string, isNew: boolean] {
    if (!this.isDirect) return ['', true];
    const known = this.names.get(text);
    const name = known ?? `idempotency_${this.names.size}`;
    this.names.set(text, name);
    return [name, !known];
  }

  /** After an error, nothing tells which of the batch's statements were parsed. */
  batchEnded(error?: { code?: string }): void {
    if (error || ++this.batches % BATCHES_PER_PLAN === 0) this.names.clear();
    if (error?.code === STATEMENT_IS_GONE) this.isDirect = false;
  }
}
