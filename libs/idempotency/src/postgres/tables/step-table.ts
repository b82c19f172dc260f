import { idText } from '../../core/identity.js';
import {
  type DueQuery,
  MAX_BACK_OFF_MS,
  type Operation,
  type RecordId,
  type StoredOperation,
  type UnfinishedPage,
} from '../../core/store.js';
import { epochMs, intervalOf, isMarker, THIS_KEY } from './key-table.js';
import { BEGAN, CALL } from './migration.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';

const COLUMNS =
  'client_id, key, position, name, operation_id, route, fingerprint, started_at, expires_at';

const STEP = `client_id, key, operation_id::text, route, encode(fingerprint, 'hex'), position::text,
  ${epochMs('expires_at')}, (expires_at <= statement_timestamp())::text,
  name, ${epochMs('started_at')}, ${epochMs('finished_at')}, encode(result, 'base64')`;

const SAME_KEY = '(other.client_id, other.key) = (step.client_id, step.key)';

/** A backlog appears faster than the table's statistics, and the planner would sort all of it. */
export const IN_INDEX_ORDER: Statement = [
  `SELECT set_config('enable_sort', 'off', true), set_config('jit', 'off', true)`,
];

/** Every statement on the steps table. Its rows count only while their key has a marker. */
export class StepTable {
  // These are about the row `step`. OFFSET 0 keeps each to an index probe, where a join could scan.
  private readonly hasMarker: string;
  /** It has a marker, and has made no progress within `$1`. */
  private readonly isIdle: string;
  private readonly startSql: string;
  private readonly finishSql: string;
  private readonly deleteSql: string;

  constructor(
    private readonly table: string,
    keyTable: string,
  ) {
    this.hasMarker = `EXISTS (SELECT FROM ${keyTable} AS other
      WHERE ${SAME_KEY} AND ${isMarker('other')} OFFSET 0)`;
    this.isIdle = `${this.hasMarker} AND NOT EXISTS (SELECT FROM ${table} AS other WHERE ${SAME_KEY}
      AND coalesce(finished_at, started_at) > statement_timestamp() - $1::interval OFFSET 0)`;
    this.startSql = prepared(`INSERT INTO ${table} (${COLUMNS}) VALUES
      ($1, $2, $3, $4, $5, $6, $7, statement_timestamp(), statement_timestamp() + $8::interval)`);
    this.finishSql = prepared(`WITH finished AS (
        INSERT INTO ${table} AS step (${COLUMNS}) VALUES ($1, $2, $3, '', $4, '', '', now(), now())
        ON CONFLICT (client_id, key, position)
        DO UPDATE SET result = $5, finished_at = statement_timestamp()
        WHERE step.finished_at IS NULL AND step.operation_id = excluded.operation_id
        RETURNING finished_at)
      SELECT (1 / count(finished_at))::text FROM finished`);
    this.deleteSql = prepared(`DELETE FROM ${table} WHERE ${THIS_KEY}`);
  }

  lookUp({ clientId, key }: RecordId): Statement {
    return [
      `SELECT ${STEP} FROM ${this.table} AS step WHERE ${THIS_KEY} ORDER BY step.position`,
      clientId,
      key,
    ];
  }

  list({ olderThanMs, limit, clientId, after }: UnfinishedPage): Statement {
    return [
      `SELECT ${STEP} FROM (
         SELECT client_id AS owner, key AS own_key, ${BEGAN} AS began FROM ${this.table} AS step
         WHERE position = 0 AND (${BEGAN}, client_id, key) > ($3::timestamp, $4, $5)
           AND ${BEGAN} <= (statement_timestamp() - $1::interval) AT TIME ZONE 'UTC'
           AND ${clientId === undefined ? 'true' : 'client_id = $6'} AND ${this.isIdle}
         ORDER BY began, client_id, key LIMIT $2) AS oldest,
         LATERAL (SELECT * FROM ${this.table} WHERE (client_id, key) = (owner, own_key) OFFSET 0) AS step
       ORDER BY began, owner, own_key, step.position`,
      intervalOf(olderThanMs),
      String(limit),
      ...(after
        ? [after.startedAt.toISOString(), after.clientId, after.key]
        : ['-infinity', '', '']),
      ...(clientId === undefined ? [] : [clientId]),
    ];
  }

  /** In the row of a call, `expires_at` is the time from which it counts as idle. */
  takeDue({ names, idleMs, limit }: DueQuery): Statement {
    return [
      `UPDATE ${this.table} AS step SET expires_at = CASE
         WHEN (SELECT expires_at FROM ${this.table} AS other WHERE ${SAME_KEY} AND position = 0) <= now()
         THEN 'infinity' ELSE now() + least((now() - started_at) / 2, $4::interval) END
       WHERE ctid = ANY(ARRAY(SELECT ctid FROM ${this.table} AS step
         WHERE position = ${CALL} AND expires_at <= now() - $1::interval
           AND name = ANY(ARRAY(SELECT json_array_elements_text($3))) AND ${this.isIdle}
         ORDER BY expires_at LIMIT $2 FOR UPDATE SKIP LOCKED))
       RETURNING client_id, key`,
      intervalOf(idleMs),
      String(limit),
      JSON.stringify(names),
      intervalOf(MAX_BACK_OFF_MS),
    ];
  }

  /** Goes with the start of the first step. */
  insertCall(id: RecordId, operation: Operation): Statement[] {
    const { call } = operation;
    if (!call) return [];
    return [
      this.start(id, operation, CALL, call.name, 0),
      this.finish(id, operation, CALL, call.note),
    ];
  }

  start(
    id: RecordId,
    operation: Operation,
    position: number,
    name: string,
    ttlMs: number,
  ): Statement {
    return [
      this.startSql,
      id.clientId,
      id.key,
      String(position),
      name,
      operation.operationId,
      operation.route,
      operation.fingerprint,
      intervalOf(ttlMs),
    ];
  }

  /**
   * Fails unless the step is there and unfinished. An UPDATE would take predicate locks at
   * SERIALIZABLE, so this is an INSERT that must meet a conflict.
   */
  finish(id: RecordId, { operationId }: Operation, position: number, result: Buffer): Statement {
    return [this.finishSql, id.clientId, id.key, String(position), operationId, result];
  }

  /** The table is often empty, and a plan that was kept from then would scan all that it grows to. */
  delete({ clientId, key }: RecordId): Statement[] {
    return [
      [prepared('SET LOCAL enable_seqscan = off')],
      [this.deleteSql, clientId, key],
      [prepared('SET LOCAL enable_seqscan TO DEFAULT')],
    ];
  }

  /** Steps whose marker is gone: all, or those of a client, or of one of its keys. */
  deleteOrphans(...owner: [clientId?: string, key?: string]): Statement {
    const only = ['true', 'client_id = $1', THIS_KEY][owner.length];
    const sql = `DELETE FROM ${this.table} AS step WHERE ${only} AND NOT ${this.hasMarker}`;
    return [sql, ...(owner as string[])];
  }
}

export function readOperations({ rows }: Reply): StoredOperation[] {
  const operations = new Map<string, StoredOperation>();
  const time = (ms: string): Date => new Date(Number(ms));
  for (const row of rows as string[][]) {
    const [clientId, key, operationId, route, fingerprint, position, expiresAt, isExpired] = row;
    const [name, startedAt, finishedAt, base64] = row.slice(-4);
    const id = { clientId, key };
    const operation: StoredOperation = operations.get(idText(id)) ?? {
      ...{ id, operationId, route, fingerprint: Buffer.from(fingerprint, 'hex') },
      ...{ expiresAt: time(expiresAt), isExpired: false, steps: [] },
    };
    operations.set(idText(id), operation);
    const result = Buffer.from(base64 ?? '', 'base64');
    if (position === '0') {
      [operation.expiresAt, operation.isExpired] = [time(expiresAt), isExpired === 'true'];
    }
    const finished = finishedAt && { finishedAt: time(finishedAt), result };
    if (Number(position) === CALL) operation.call = { name, note: result };
    else operation.steps.push({ name, startedAt: time(startedAt), ...finished });
  }
  return [...operations.values()];
}
