import { isGraph } from './codec/format.js';
import type { Engine } from './engine.js';
import { IdempotencyException, tooLarge, unavailable } from './exception.js';
import { execute, type Job, type Result } from './execute.js';
import type { Execution } from './execution.js';
import { type Ending, JSON_HEADERS, TRY_AGAIN } from './fate.js';
import { openOperation } from './journal.js';
import { limitsOf } from './limits.js';
import type { Answer, RecordId, StoredOperation } from './store.js';
import { describeOperation, type UnfinishedOperation } from './unfinished.js';

// Two jobs that end an operation in its client's place. Like a retry, each must win the key.

/** The answer that every retry of a settled operation gets. */
export interface Settlement {
  status: number;
  /** Sent as JSON. */
  body?: unknown;
}

/** Calls the operation's `@Resumable()` method again. Resolves to nothing if it is not unfinished. */
export async function resume(engine: Engine, id: RecordId): Promise<Result | undefined> {
  const operation = await findOperation(engine, id);
  if (!operation) return undefined;
  const { call, fingerprint } = openOperation(operation, engine.vault);
  const name = operation.call?.name ?? '';
  const method = engine.resumables?.get(name);
  if (!call || !method) {
    const why = call ? `this instance has no @Resumable("${name}")` : 'it began in no such method';
    throw new Error(`Only a @Resumable() method can be resumed, and ${why}. Use settle().`);
  }
  const job = {
    origin: { source: 'resume', operation: name },
    limits: { ...call.limits, waitMs: 0 },
    settings: call.settings,
    identify: () => ({ id, fingerprint }),
  } as const;
  return takeOver(engine, job, operation, async (execution) => {
    await method(...(engine.codec.decode(call.args) as unknown[]));
    const answer = execution.steps?.method?.answer;
    if (answer && answer.status < 400) return answer;
    throw new Error(`A decorator of @Resumable("${name}") answered in the method's place.`);
  });
}

export async function settle(
  engine: Engine,
  id: RecordId,
  work: (operation: UnfinishedOperation) => Settlement | Promise<Settlement>,
): Promise<Result | undefined> {
  const operation = await findOperation(engine, id);
  if (!operation) return undefined;
  const { codec, vault, options } = engine;
  const { call, fingerprint } = openOperation(operation, vault);
  const ttlMs = Math.max(+operation.expiresAt - +operation.steps[0].startedAt, 1);
  const job = {
    origin: { source: 'settle', operation: operation.route },
    limits: { ...limitsOf(options, false), ttlMs, waitMs: 0 },
    settings: call?.settings,
    identify: () => ({ id, fingerprint }),
  } as const;
  return takeOver(engine, job, operation, async (_, latest) => {
    const { status, body } = Object(await work(describeOperation(latest, engine))) as Settlement;
    if (!Number.isInteger(status) || status < 200 || status >= 500 || TRY_AGAIN.has(status)) {
      throw new TypeError(
        'The work of settle() must return { status, body }, with a final status below 500.',
      );
    }
    // No serializer will see it, so the codec drops the fields that are marked @Exclude().
    const encoded = await codec.encode(body, 'the body of settle()');
    const json = Buffer.from(JSON.stringify(codec.decode(encoded)) ?? '');
    if (json.length > job.limits.maxResponseBytes) throw tooLarge(job.limits.maxResponseBytes);
    const result = isGraph(encoded) ? encoded.toString() : undefined;
    return { status, headers: JSON_HEADERS, body: json, result };
  });
}

async function findOperation(engine: Engine, id: RecordId): Promise<StoredOperation | undefined> {
  const found = await (await engine.store()).find(id);
  if (found?.state === 'in_flight') throw new IdempotencyException('idempotency_key_in_flight');
  return found?.state === 'unfinished' ? found.operation : undefined;
}

/** `operation` was read without the lock, so it may have been finished or forgotten since. */
async function takeOver(
  engine: Engine,
  job: Omit<Job, 'run'>,
  { operationId }: StoredOperation,
  work: (execution: Execution, latest: StoredOperation) => Promise<Answer>,
): Promise<Result | undefined> {
  let isStillThere = true;
  const run = async (execution: Execution, latest?: StoredOperation): Promise<Ending> => {
    try {
      isStillThere = latest?.operationId === operationId;
      if (!isStillThere) throw unavailable('The operation is not unfinished', 'it has just ended');
      const handler = (): Promise<Answer> => execution.asHandler(() => work(execution, latest!));
      return { how: 'returned', answer: await execution.attempt(handler) };
    } catch (error) {
      return { how: 'threw', error: execution.explain(error) };
    }
  };
  const result = await execute(engine, { ...job, run });
  return isStillThere && (result.stored || !result.answer) ? result : undefined;
}
