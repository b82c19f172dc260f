import type { AnswerHeaders, NewRecord, RecordId, StoredRecord } from '../core/store.js';
import type { Reply, Statement } from '../transaction/batch.js';
import { keyLock, PRUNE_LOCK } from './lock-id.js';

const COLUMNS = 'client_id, key, fingerprint, status, headers, body, created_at, expires_at';
const THIS_KEY = 'client_id = $1 AND key = $2';

// now() stands still at BEGIN, and expiry counts from the commit.
const EXPIRED = 'expires_at <= statement_timestamp()';

const RECORD = `${EXPIRED}, encode(fingerprint, 'hex'), status, headers, encode(body, 'base64')`;

export type Lookup = NewRecord | 'expired' | 'absent';

/** Every statement on the key table. Users' text travels only in bind parameters. */
export class KeyTable {
  // Built once: every request looks these texts up among the prepared statements.
  private readonly lookUpSql: string;
  private readonly insertSql: string;

  constructor(private readonly table: string) {
    this.lookUpSql = `SELECT ${RECORD} FROM ${table} WHERE ${THIS_KEY}`;
    this.insertSql = `INSERT INTO ${table} (${COLUMNS})
      VALUES ($1, $2, $3, $4, $5, $6, statement_timestamp(), statement_timestamp() + $7::interval)`;
  }

  lookUp({ clientId, key }: RecordId): Statement {
    return [this.lookUpSql, clientId, key];
  }

  lookUpWithTimes({ clientId, key }: RecordId): Statement {
    const times = 'extract(epoch FROM created_at), extract(epoch FROM expires_at)';
    return [`SELECT ${RECORD}, ${times} FROM ${this.table} WHERE ${THIS_KEY}`, clientId, key];
  }

  /**
   * Inserts a row, to be rolled back, if this transaction has the lock and the key is free. Unlike
   * a SELECT it sees past the snapshot, and at SERIALIZABLE it takes no predicate lock.
   */
  probe(id: RecordId): Statement {
    return [
      `INSERT INTO ${this.table} (${COLUMNS}) SELECT $1, $2, '', 0, '{}', '', now(), now()
       WHERE pg_try_advisory_xact_lock($3) ON CONFLICT DO NOTHING`,
      id.clientId,
      id.key,
      keyLock(id),
    ];
  }

  /** No `ON CONFLICT`: meeting a live record must fail, and take the business writes with it. */
  insert(
    { clientId, key }: RecordId,
    { fingerprint, answer }: NewRecord,
    ttlMs: number,
  ): Statement {
    return [
      this.insertSql,
      clientId,
      key,
      fingerprint,
      String(answer.status),
      JSON.stringify(answer.headers),
      answer.body,
      `${ttlMs / 1000} seconds`,
    ];
  }

  deleteExpired({ clientId, key }: RecordId): Statement {
    return [`DELETE FROM ${this.table} WHERE ${THIS_KEY} AND ${EXPIRED}`, clientId, key];
  }

  deleteLive({ clientId, key }: RecordId): Statement {
    return [`DELETE FROM ${this.table} WHERE ${THIS_KEY} AND NOT ${EXPIRED}`, clientId, key];
  }

  /** Deletes nothing while another instance is pruning, and skips rows that a request is reusing. */
  pruneBatch(size: number): Statement {
    return [
      `DELETE FROM ${this.table} WHERE ${EXPIRED} AND ctid = ANY(ARRAY(
         SELECT ctid FROM ${this.table} WHERE (SELECT pg_try_advisory_xact_lock($1)) AND ${EXPIRED}
         ORDER BY expires_at LIMIT ${size} FOR UPDATE SKIP LOCKED))`,
      PRUNE_LOCK,
    ];
  }
}

export function readLookup({ row }: Reply): Lookup {
  if (!row) return 'absent';
  const [expired, fingerprint, status, headers, body] = row as string[];
  if (expired === 't') return 'expired';
  return {
    fingerprint: Buffer.from(fingerprint, 'hex'),
    answer: {
      status: Number(status),
      headers: JSON.parse(headers) as AnswerHeaders,
      body: Buffer.from(body, 'base64'),
    },
  };
}

export function readStoredRecord(reply: Reply): StoredRecord | undefined {
  const record = readLookup(reply);
  if (typeof record === 'string') return undefined;
  const [createdAt, expiresAt] = reply
    .row!.slice(-2)
    .map((epoch) => new Date(Number(epoch) * 1000));
  return { ...record, createdAt, expiresAt };
}
