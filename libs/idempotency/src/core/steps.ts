import { randomUUID } from 'node:crypto';
import { IdempotencyException, tooLarge } from './exception.js';
import type { Execution, StepRunner, StepWork } from './execution.js';
import { isScopeName, MAX_ID_LENGTH, stepKey } from './identity.js';
import { fromJson, toJson } from './json.js';
import { assertSameRequest, type Comparison } from './key-reuse.js';
import type { NewRecord, Operation, RecordId, StepLog } from './store.js';

interface Step {
  name: string;
  /** JSON. Absent until the step has finished. */
  result?: Buffer;
}

/** What a step's result is sealed for, so that it cannot stand in for another's. */
export function resultPurpose(operationId: string, position: number): string {
  return `step ${operationId} ${position}`;
}

const HAS_ENDED = 'its request has ended. Await every step.';

function cannotBegin(name: string, why: string): Error {
  return new Error(`The step "${name}" cannot begin: ${why}`);
}

/** The steps of one execution: those that have been begun, and how far this attempt has come. */
export class Steps implements StepRunner {
  private operation?: Operation;
  private readonly begun: Step[] = [];
  private passed = 0;
  private running?: string;
  private thrower?: string;
  /** Stays, so that a handler which catches it still stores nothing. */
  private mismatch?: IdempotencyException;

  constructor(
    private readonly execution: Execution,
    private readonly id: RecordId,
    private readonly request: Comparison,
    private readonly log: StepLog,
  ) {
    this.operation = log.begun;
    if (!log.begun) return;
    const { vault } = execution.engine;
    const { operationId, steps } = log.begun;
    const stored = vault.openBytes(id, 'fingerprint', log.begun.fingerprint);
    assertSameRequest(request, stored, steps.at(0)?.startedAt);
    // Opened now: inside step(), a handler could take the failure for the step's own.
    this.begun = steps.map(({ name, result }, position) => ({
      name,
      result: result && vault.openBytes(id, resultPurpose(operationId, position), result),
    }));
    execution.takeKey();
  }

  rewind(): void {
    this.passed = 0;
    this.thrower = undefined;
  }

  async run(name: string, work: StepWork<unknown>, recover = work): Promise<unknown> {
    this.assertMayBegin(name);
    const { execution } = this;
    this.running = name;
    try {
      await this.log.prepare?.();
      execution.takeKey();
      const position = this.passed++;
      const earlier = this.begun.at(position);
      if (earlier && earlier.name !== name) {
        throw this.changed(`began "${earlier.name}" where this one has "${name}"`);
      }
      const step = earlier ?? (await this.start(position, name));
      step.result ??= await this.perform(position, name, earlier ? recover : work);
      return fromJson(step.result);
    } catch (error) {
      this.thrower = name;
      throw error;
    } finally {
      this.running = undefined;
    }
  }

  /** Storing an answer ends the operation, and would hide what a skipped step has done. */
  assertAllPassed(): void {
    if (this.mismatch) throw this.mismatch;
    const skipped = this.begun.at(this.passed);
    if (skipped) throw this.changed(`began "${skipped.name}", and this one ended before it`);
    if (this.running === undefined) return;
    const reason = `The handler ended while the step "${this.running}" ran. Await every step.`;
    throw new IdempotencyException('idempotency_transaction_failed', reason);
  }

  private assertMayBegin(name: string): void {
    if (typeof name !== 'string' || !isScopeName(name)) {
      throw new TypeError(`step() needs a name of 1 to ${MAX_ID_LENGTH} characters.`);
    }
    if (this.mismatch) throw this.mismatch;
    if (this.execution.phase !== 'running') throw cannotBegin(name, HAS_ENDED);
    if (this.running !== undefined) {
      throw cannotBegin(
        name,
        `"${this.running}" is still running. Run steps one after another, and never nested.`,
      );
    }
    if (this.thrower !== undefined) {
      throw cannotBegin(
        name,
        `"${this.thrower}" threw. Return a decline from it as a value, and branch on that.`,
      );
    }
    if (this.begun.some((step, position) => position < this.passed && step.name === name)) {
      throw cannotBegin(
        name,
        'that name has been used. Give each step its own, as in `refund ${item.id}`.',
      );
    }
  }

  private async start(position: number, name: string): Promise<Step> {
    const { engine, origin } = this.execution;
    this.operation ??= {
      operationId: randomUUID(),
      route: origin.operation,
      fingerprint: engine.vault.sealBytes(this.id, 'fingerprint', this.request.fingerprint),
    };
    await this.log.start(this.operation, position, name, this.refusal());
    return (this.begun[position] = { name });
  }

  private perform(position: number, name: string, work: StepWork<unknown>): Promise<Buffer> {
    const { engine, limits } = this.execution;
    const operation = this.operation!;
    const perform = async (): Promise<Buffer> => {
      // Nobody would save the outcome of a call that began after the request's end.
      if (this.execution.phase !== 'running') throw cannotBegin(name, HAS_ENDED);
      const json = await toJson(await work({ key: stepKey(operation.operationId, name) }));
      if (json.length > limits.maxResponseBytes) throw tooLarge(limits.maxResponseBytes);
      const purpose = resultPurpose(operation.operationId, position);
      await this.log.finish(operation, position, engine.vault.sealBytes(this.id, purpose, json));
      return json;
    };
    return this.log.run?.(perform) ?? this.execution.asStep(perform);
  }

  /** Part of the stored format. Only a route can replay "try again"; the rest match nothing. */
  private refusal(): NewRecord {
    const { engine, origin } = this.execution;
    const isReplayable = origin.source === 'http' && !engine.options.encryption;
    const problem = new IdempotencyException('idempotency_unavailable').getResponse();
    return {
      fingerprint: isReplayable ? this.request.fingerprint : Buffer.alloc(0),
      answer: {
        status: 503,
        headers: { 'content-type': 'application/problem+json; charset=utf-8', 'retry-after': '1' },
        body: Buffer.from(JSON.stringify(problem)),
      },
    };
  }

  private changed(how: string): IdempotencyException {
    const reason = `An earlier attempt ${how}. Restore those steps, or settle it and forget() the key.`;
    return (this.mismatch = new IdempotencyException('idempotency_steps_changed', reason));
  }
}
