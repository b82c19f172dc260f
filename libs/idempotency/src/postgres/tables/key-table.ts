import {
  type AnswerHeaders,
  type NewRecord,
  type RecordId,
  RESUMED_STATUS,
  type StoredRecord,
} from '../../core/store.js';
import { lockIdOf, PRUNE_LOCK } from './lock-id.js';
import type { Reply, Row, Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';

/** A larger body travels on a pooled connection, so that it delays no other request's batch. */
export const SMALL_BYTES = 64 * 1024;

/** pg copies a row several times while it gathers it, which costs little only if it is short. */
const PIECE_BYTES = 24 * 1024;

const COLUMNS = 'client_id, key, fingerprint, status, headers, body, created_at, expires_at';
export const THIS_KEY = 'client_id = $1 AND key = $2';

// now() stands still at BEGIN, and expiry counts from the commit.
const EXPIRED = 'expires_at <= statement_timestamp()';

/** The row of an unfinished operation, which keeps out a release that knows no steps. No 503 is stored. */
export function isMarker(row?: string): string {
  const of = row ? `${row}.` : '';
  return `(${of}status = 503 AND ${of}expires_at = 'infinity')`;
}

const IS_MARKER = isMarker();

const STATES = `WHEN ${EXPIRED} THEN 'expired' WHEN ${IS_MARKER} THEN 'unfinished'`;
const HEAD = `encode(fingerprint, 'hex'), status::text, headers::text`;

export type Lookup = NewRecord | 'absent' | 'expired' | 'unfinished' | 'resumed' | 'large';

export function epochMs(column: string): string {
  return `(extract(epoch FROM ${column}) * 1000)::text`;
}

/** Every statement on the key table. Users' text travels only in bind parameters. */
export class KeyTable {
  private readonly lookUpSql: string;
  private readonly insertSql: string;
  private readonly insertMarkerSql: string;
  private readonly replaceMarkerSql: string;

  constructor(readonly table: string) {
    // The LIMIT keeps the planner to one index probe for each key, whatever it knows of the table.
    this.lookUpSql = prepared(`
      SELECT (n - 1)::text, CASE ${STATES} WHEN status = ${RESUMED_STATUS} THEN 'resumed' END, ${HEAD},
        CASE WHEN octet_length(body) <= ${SMALL_BYTES} THEN encode(body, 'base64') END,
        ${epochMs('created_at')}
      FROM json_array_elements($1) WITH ORDINALITY AS wanted(id, n),
        LATERAL (SELECT * FROM ${table} WHERE client_id = id->>0 AND key = id->>1 LIMIT 1) AS found`);
    this.insertSql = prepared(`INSERT INTO ${table} AS stored (${COLUMNS})
      VALUES ($1, $2, $3, $4, $5, $6, statement_timestamp(), statement_timestamp() + $7::interval)`);
    this.insertMarkerSql = prepared(`INSERT INTO ${table} (${COLUMNS})
      VALUES ($1, $2, $3, $4, $5, $6, statement_timestamp(), 'infinity')`);
    const fresh = COLUMNS.split(', ').slice(2);
    this.replaceMarkerSql =
      prepared(`WITH replaced AS (${this.insertSql} ON CONFLICT (client_id, key)
        DO UPDATE SET ${fresh.map((column) => `${column} = excluded.${column}`).join(', ')}
        WHERE ${isMarker('stored')} RETURNING 1)
      SELECT (1 / count(*))::text FROM replaced`);
  }

  lookUp(ids: (RecordId | undefined)[]): Statement {
    return [this.lookUpSql, JSON.stringify(ids.map((id) => (id ? [id.clientId, id.key] : [])))];
  }

  /** One row for each piece of the body. The subquery decompresses it once for all of them. */
  lookUpWhole({ clientId, key }: RecordId): Statement {
    const sql = `SELECT CASE ${STATES} END, ${HEAD},
        encode(substr(whole, start + 1, ${PIECE_BYTES}), 'base64'), ${epochMs('created_at')},
        ${epochMs('expires_at')}, length(whole)::text, start::text
      FROM (SELECT *, body || '' AS whole FROM ${this.table} WHERE ${THIS_KEY} OFFSET 0) AS found,
        generate_series(0, length(whole), ${PIECE_BYTES}) AS start`;
    return [sql, clientId, key];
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
      lockIdOf(id),
    ];
  }

  /** No `ON CONFLICT`: meeting a live record must fail, and take the business writes with it. */
  insert(id: RecordId, record: NewRecord, ttlMs: number): Statement {
    return [this.insertSql, ...valuesOf(id, record), intervalOf(ttlMs)];
  }

  insertMarker(id: RecordId, refusal: NewRecord): Statement {
    return [this.insertMarkerSql, ...valuesOf(id, refusal)];
  }

  /** Fails if a record is there. An UPDATE would take predicate locks at SERIALIZABLE. */
  replaceMarker(id: RecordId, record: NewRecord, ttlMs: number): Statement {
    return [this.replaceMarkerSql, ...valuesOf(id, record), intervalOf(ttlMs)];
  }

  deleteExpired({ clientId, key }: RecordId): Statement {
    return [`DELETE FROM ${this.table} WHERE ${THIS_KEY} AND ${EXPIRED}`, clientId, key];
  }

  deleteResumed({ clientId, key }: RecordId): Statement {
    const isResumed = `status = ${RESUMED_STATUS} AND NOT ${IS_MARKER}`;
    return [`DELETE FROM ${this.table} WHERE ${THIS_KEY} AND ${isResumed}`, clientId, key];
  }

  /** Leaves the marker of an operation that is running. */
  deleteLive(id: RecordId): Statement {
    return [
      `DELETE FROM ${this.table} WHERE ${THIS_KEY}
         AND CASE WHEN ${IS_MARKER} THEN pg_try_advisory_xact_lock($3) ELSE NOT ${EXPIRED} END`,
      id.clientId,
      id.key,
      lockIdOf(id),
    ];
  }

  /** Lists a client's next keys, and deletes those that are not markers. */
  deleteOfClient(clientId: string, afterKey: string, size: number): Statement {
    return [
      `WITH page AS (SELECT key, ${IS_MARKER} AS is_marker FROM ${this.table}
           WHERE client_id = $1 AND key > $2 ORDER BY key LIMIT ${size}),
         deleted AS (DELETE FROM ${this.table} WHERE client_id = $1 AND NOT ${IS_MARKER}
           AND key = ANY(ARRAY(SELECT key FROM page)) RETURNING key)
       SELECT key, (deleted.key IS NOT NULL)::text FROM page LEFT JOIN deleted USING (key) ORDER BY key`,
      clientId,
      afterKey,
    ];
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

export function intervalOf(ms: number): string {
  return `${ms / 1000} seconds`;
}

function valuesOf({ clientId, key }: RecordId, record: NewRecord): (string | Buffer)[] {
  const { status, headers, body } = record.answer;
  return [clientId, key, record.fingerprint, String(status), JSON.stringify(headers), body];
}

function readRow([state, fingerprint, status, headers, body, createdAt]: Row): Lookup {
  if (state || body === null) return (state ?? 'large') as Lookup;
  return {
    fingerprint: Buffer.from(fingerprint!, 'hex'),
    answer: {
      status: Number(status),
      headers: JSON.parse(headers!) as AnswerHeaders,
      body: Buffer.from(body, 'base64'),
    },
    createdAt: new Date(Number(createdAt)),
  };
}

/** By the id's place in the list. An absent key has no entry. */
export function readLookups({ rows }: Reply): Map<number, Lookup> {
  return new Map(rows.map(([index, ...row]) => [Number(index), readRow(row)]));
}

export function readWhole({ rows }: Reply): StoredRecord | Extract<Lookup, string> {
  const record = rows.length > 0 ? readRow(rows[0]) : 'absent';
  if (typeof record === 'string') return record;
  const [createdAt, expiresAt, length] = rows[0].slice(5).map(Number);
  const body = Buffer.alloc(length);
  for (const row of rows) body.write(row[4]!, Number(row.at(-1)), 'base64');
  const answer = { ...record.answer, body };
  return { ...record, answer, createdAt: new Date(createdAt), expiresAt: new Date(expiresAt) };
}
