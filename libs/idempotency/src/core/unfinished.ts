import type { Engine } from './engine.js';
import { messageOf } from './exception.js';
import { type ClientId, ownerOf } from './identity.js';
import { entriesOf, openOperation } from './journal.js';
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

/** It is also an address for `settle()`, `resume()`, `find()` and `forget()`. */
export type UnfinishedOperation = (
  { clientId: string; consumer?: never } | { consumer: string; clientId?: never }
) & {
  key: string;
  /** `Class.method`, or `run`. */
  route: string;
  /** The name of the `@Resumable()` method that holds its steps. */
  resumable?: string;
  /** It has failed, and only goes backward. The undos that have begun follow its steps. */
  isUndoing?: true;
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
  /** Lists this client's alone. */
  clientId?: ClientId;
  /** Default: 100. */
  limit?: number;
  /** The last entry of the previous page. It may have been finished or forgotten since. */
  after?: UnfinishedOperation;
}

export function describeOperation(
  operation: StoredOperation,
  { vault, codec }: Engine,
): UnfinishedOperation {
  const { id, route, call, expiresAt } = operation;
  const entries = entriesOf(operation);
  let results: unknown[] = [];
  let unreadable: string | undefined;
  try {
    results = openOperation(operation, vault).entries.map(
      ({ kind, result }) => result && kind !== 'failure' && codec.decode(result),
    );
  } catch (error) {
    unreadable = messageOf(error);
  }
  const steps = operation.steps.flatMap(({ name, startedAt, finishedAt }, position) => {
    const { kind, key } = entries[position];
    const begun = { name, key, startedAt };
    // A failure has no name, or that of the step which threw it.
    if (kind === 'failure' || !finishedAt) return name ? begun : [];
    return { ...begun, finishedAt, ...(!unreadable && { result: results[position] }) };
  });
  const last = operation.steps.at(-1)!;
  return {
    ...ownerOf(id.clientId),
    key: id.key,
    route,
    ...(call && { resumable: call.name }),
    ...(entries.some(({ kind }) => kind === 'failure') && { isUndoing: true }),
    steps,
    startedAt: steps[0].startedAt,
    updatedAt: last.finishedAt ?? last.startedAt,
    expiresAt,
    ...(unreadable && { unreadable }),
  };
}
