import type { Engine } from './engine.js';
import { messageOf } from './exception.js';
import { ownerOf, stepKey } from './identity.js';
import { resultPurpose } from './steps.js';
import type { StoredOperation } from './store.js';

export interface UnfinishedStep {
  name: string;
  /** What its work was given to send to another system. */
  key: string;
  startedAt: Date;
  /** Absent if the step was begun and may or may not have had its effect. */
  finishedAt?: Date;
  result?: unknown;
}

/** It is also an address for `find()` and `forget()`. */
export type UnfinishedOperation = (
  { clientId: string; consumer?: never } | { consumer: string; clientId?: never }
) & {
  key: string;
  /** `Class.method`, or `run`. */
  route: string;
  steps: UnfinishedStep[];
  startedAt: Date;
  /** When a step last began or finished. */
  updatedAt: Date;
  /** From then on a retry is refused, since other systems may have forgotten the steps' keys. */
  expiresAt: Date;
  /** Why this instance cannot open it, such as a retired encryption key. Its steps have no results. */
  unreadable?: string;
};

export interface UnfinishedQuery {
  /** Leaves out operations that began or finished a step more recently. Default: 0. */
  olderThanMs?: number;
  /** Default: 100. */
  limit?: number;
  /** The last entry of the previous page. It may have been finished or forgotten since. */
  after?: UnfinishedOperation;
}

export function describeOperation(
  operation: StoredOperation,
  { vault, codec }: Engine,
): UnfinishedOperation {
  const { id, operationId, route, expiresAt } = operation;
  let results: unknown[] = [];
  let unreadable: string | undefined;
  try {
    vault.openBytes(id, 'fingerprint', operation.fingerprint);
    results = operation.steps.map(
      ({ result }, position) =>
        result && codec.decode(vault.openBytes(id, resultPurpose(operationId, position), result)),
    );
  } catch (error) {
    unreadable = messageOf(error);
  }
  const steps = operation.steps.map(({ result, ...step }, position) => ({
    ...step,
    key: stepKey(operationId, step.name),
    ...(result && !unreadable && { result: results[position] }),
  }));
  const last = steps.at(-1)!;
  const times = {
    startedAt: steps[0].startedAt,
    updatedAt: last.finishedAt ?? last.startedAt,
    expiresAt,
  };
  return {
    ...ownerOf(id.clientId),
    key: id.key,
    route,
    steps,
    ...times,
    ...(unreadable && { unreadable }),
  };
}
