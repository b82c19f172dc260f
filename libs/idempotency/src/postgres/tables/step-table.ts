import { idText } from '../../core/identity.js';
import type { Operation, RecordId, StoredOperation, UnfinishedPage } from '../../core/store.js';
import { epochMs, intervalOf, isMarker, THIS_KEY } from './key-table.js';
import type { Reply, Statement } from '../connection/pipeline.js';
import { prepared } from '../connection/prepared.js';

const COLUMNS =
  'client_id, key, position, name, operation_id, route, fingerprint, started_at, expires_at';

const STEP = `client_id, key, operation_id::text, route, encode(fingerprint, 'hex'),
  ${epochMs('expires_at')}, name, ${epochMs('started_at')}, ${epochMs('finished_at')},
  encode(result, 'base64')`;

/** Cut to what a `Date` holds, so that a listed entry marks its own place. */
const BEGAN_MS = 'floor(extract(epoch FROM min(started_at) FILTER (WHERE position = 0)) * 1000)';

/** Every statement on the steps table. Its rows count only while their key has a marker. */
export class StepTable {
  private readonly hasMarker: string;

  constructor(
    private readonly table: string,
    keyTable: string,
  ) {
    this.hasMarker = `EXISTS (SELECT FROM ${keyTable} AS marker
      WHERE (marker.client_id, marker.key) = (step.client_id, step.key) AND ${isMarker('marker')})`;
  }

  /** Nothing, once the first step is older than `ttlMs`. */
  lookUpResumable({ clientId, key }: RecordId): Statement {
    return [
      `SELECT ${STEP} FROM ${this.table} WHERE ${THIS_KEY} AND EXISTS (SELECT FROM ${this.table}
         WHERE ${THIS_KEY} AND position = 0 AND expires_at > statement_timestamp())
       ORDER BY position`,
      clientId,
      key,
    ];
  }

  list({ olderThanMs, limit, after }: UnfinishedPage): Statement {
    return [
      `SELECT ${STEP} FROM ${this.table} JOIN (
         SELECT client_id, key, ${BEGAN_MS} AS began FROM ${this.table} AS step
         WHERE ${this.hasMarker} GROUP BY client_id, key
         HAVING max(coalesce(finished_at, started_at)) <= statement_timestamp() - $1::interval
           AND (${BEGAN_MS}, client_id, key) > ($3::bigint, $4, $5)
         ORDER BY began, client_id, key LIMIT $2) AS oldest USING (client_id, key)
       ORDER BY began, client_id, key, position`,
      intervalOf(olderThanMs),
      String(limit),
      ...(after ? [String(+after.startedAt), after.clientId, after.key] : ['0', '', '']),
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
      prepared(`INSERT INTO ${this.table} (${COLUMNS}) VALUES
       ($1, $2, $3, $4, $5, $6, $7, statement_timestamp(), statement_timestamp() + $8::interval)`),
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
    return [
      prepared(`WITH finished AS (
         INSERT INTO ${this.table} AS step (${COLUMNS}) VALUES ($1, $2, $3, '', $4, '', '', now(), now())
         ON CONFLICT (client_id, key, position)
         DO UPDATE SET result = $5, finished_at = statement_timestamp()
         WHERE step.finished_at IS NULL AND step.operation_id = excluded.operation_id
         RETURNING finished_at)
       SELECT (1 / count(finished_at))::text FROM finished`),
      id.clientId,
      id.key,
      String(position),
      operationId,
      result,
    ];
  }

  delete({ clientId, key }: RecordId): Statement {
    return [`DELETE FROM ${this.table} WHERE ${THIS_KEY}`, clientId, key];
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
    const [clientId, key, operationId, route, fingerprint, expiresAt, ...step] = row;
    const [name, startedAt, finishedAt, result] = step;
    const id = { clientId, key };
    const operation = operations.get(idText(id)) ?? {
      id,
      operationId,
      route,
      fingerprint: Buffer.from(fingerprint, 'hex'),
      expiresAt: time(expiresAt),
      steps: [],
    };
    operations.set(idText(id), operation);
    operation.steps.push({
      name,
      startedAt: time(startedAt),
      ...(finishedAt && { finishedAt: time(finishedAt), result: Buffer.from(result, 'base64') }),
    });
  }
  return [...operations.values()];
}
