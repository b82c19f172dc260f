import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { from, lastValueFrom, type Observable } from 'rxjs';
import { ignore } from '../core/async.js';
import type { Engine } from '../core/engine.js';
import { IdempotencyException } from '../core/exception.js';
import { Execution } from '../core/execution.js';
import { runOnce } from '../core/run-once.js';
import { asAttempt } from '../transport/handler-watch.js';
import { identifyCall } from './call-identity.js';
import { type Call, callOf, isInBatch, type Mutation } from './mutation.js';
import { MutationRefusal } from './refusal.js';
import { ResultShape } from './result-shape.js';
import { namedType } from './shapes.js';

/** The latest mutation of each batched request. */
const latestOfBatch = new WeakMap<object, Promise<unknown>>();

/** One field of an operation: runs it once, and holds its result until the commit. */
export class ProtectedMutation {
  private readonly call: Call;
  private execution?: Execution;

  constructor(
    private readonly engine: Engine,
    private readonly mutation: Mutation,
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
    const { codec } = this.engine;
    const shape = new ResultShape(codec, call.info, context.getArgByIndex(2));
    try {
      const { body, isSettled } = await runOnce(this.engine, {
        origin: { source: 'graphql', operation: mutation.label, context },
        limits: mutation.limits,
        identify: () => identifyCall(mutation, call, context),
        work: async (execution) => {
          const result = await this.resultOf(execution, next);
          const { fieldName, returnType } = call.info;
          const what = `the result of the mutation "${fieldName}"`;
          return codec.encode(result, what, shape.of(namedType(returnType)));
        },
      });
      // The first call reads what was stored too, so it cannot differ from a replay.
      return codec.decode(body, isSettled ? undefined : shape);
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
