import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { from, lastValueFrom, type Observable } from 'rxjs';
import { ignore } from '../core/async.js';
import type { Engine } from '../core/engine.js';
import { IdempotencyException } from '../core/exception.js';
import { Execution } from '../core/execution.js';
import { fromJson } from '../core/json.js';
import { runOnce } from '../core/run-once.js';
import { asAttempt } from '../transport/handler-watch.js';
import { identifyCall } from './call-identity.js';
import type { KnownClasses } from './known-classes.js';
import { type Call, callOf, isInBatch, type Mutation } from './mutation.js';
import { readResult } from './read-result.js';
import { MutationRefusal } from './refusal.js';
import type { StoredResult } from './result-format.js';
import { writeResult } from './write-result.js';

/** The latest mutation of each batched request. */
const latestOfBatch = new WeakMap<object, Promise<unknown>>();

/** One field of an operation: runs it once, and holds its result until the commit. */
export class ProtectedMutation {
  private readonly call: Call;
  private execution?: Execution;

  constructor(
    private readonly engine: Engine,
    private readonly mutation: Mutation,
    private readonly classes: Promise<KnownClasses>,
    private readonly context: ExecutionContext,
  ) {
    this.call = callOf(context);
  }

  first(next: CallHandler): Observable<unknown> {
    return from(this.inTurn(() => this.resolve(next)));
  }

  last(next: CallHandler): Observable<unknown> {
    return asAttempt(this.execution!, next);
  }

  /** A batch shares its DataLoaders, which would read for one mutation in another's transaction. */
  private inTurn(resolve: () => Promise<unknown>): Promise<unknown> {
    const { call } = this;
    if (!isInBatch(call) || Execution.current(this.engine)) return resolve();
    const resolved = Promise.resolve(latestOfBatch.get(call.request)).then(resolve);
    latestOfBatch.set(call.request, resolved.catch(ignore));
    return resolved;
  }

  private async resolve(next: CallHandler): Promise<unknown> {
    const { mutation, call, context } = this;
    const classes = await this.classes;
    try {
      const { body } = await runOnce(this.engine, {
        origin: { source: 'graphql', operation: mutation.label, context },
        limits: mutation.limits,
        identify: () => identifyCall(mutation, call, context),
        work: async (execution) => {
          const result = await this.resultOf(execution, next);
          return Buffer.from(JSON.stringify(await writeResult(result, call.info, classes)));
        },
      });
      // The first call reads what was stored too, so it cannot differ from a replay.
      return readResult(fromJson(body) as StoredResult, call.info.schema, classes);
    } catch (error) {
      const { docsUrl } = this.engine.options;
      throw error instanceof IdempotencyException ? new MutationRefusal(error, docsUrl) : error;
    }
  }

  private async resultOf(execution: Execution, next: CallHandler): Promise<unknown> {
    this.execution = execution;
    const result: unknown = await lastValueFrom(next.handle());
    // To GraphQL, returning an error is the same as throwing it.
    if (result instanceof Error) {
      execution.disown();
      throw result;
    }
    if (execution.handler === 'threw' || execution.handler === 'running') {
      throw new Error('An interceptor answered for a resolver that failed or was still running.');
    }
    return result;
  }
}
