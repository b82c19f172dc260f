import { randomUUID } from 'node:crypto';
import { IdempotencyException, messageOf, misuse, tooLarge } from './exception.js';
import type { Execution, StepRunner, StepWork } from './execution.js';
import { isScopeName, MAX_ID_LENGTH, stepKey } from './identity.js';
import { assertSameRequest, type Comparison } from './key-reuse.js';
import type { NewRecord, Operation, RecordId, StepLog } from './store.js';

interface Step {
  name: string;
  /** From the codec. Absent until the step has finished. */
  result?: Buffer;
  wasTried?: boolean;
}

/** What a step's result is sealed for, so that it cannot stand in for another's. */
export function resultPurpose(operationId: string, position: number): string {
  return `step ${operationId} ${position}`;
}

const HAS_ENDED = 'its request has ended. Await every step.';

function cannotBegin(name: string, why: string): Error {
  return misuse(`The step "${name}" cannot begin: ${why}`);
}

/** The steps of one execution: those that have been begun, and how far this attempt has come. */
export class Steps implements StepRunner {
  private operation?: Operation;
  private readonly begun: Step[] = [];
  private passed = 0;
  private running?: string;
  private thrower?: string;
  unknownStep?: StepRunner['unknownStep'];

  constructor(
    private readonly execution: Execution,
    private readonly id: RecordId,
    private readonly request: Comparison,
    private readonly log: StepLog,
  ) {
    this.operation = log.begun;
    if (!log.begun) return;
    const { vault, codec } = execution.engine;
    const { operationId, steps } = log.begun;
    const stored = vault.openBytes(id, 'fingerprint', log.begun.fingerprint);
    assertSameRequest(request, stored, steps.at(0)?.startedAt);
    // Opened now: inside step(), a handler could take the failure for the step's own.
    this.begun = steps.map(({ name, result }, position) => ({
      name,
      wasTried: true,
      result: result && vault.openBytes(id, resultPurpose(operationId, position), result),
    }));
    for (const { result } of this.begun) if (result) codec.decode(result);
    execution.takeKey('step');
  }

  get hasBegun(): boolean {
    return this.begun.length > 0;
  }

  rewind(): void {
    this.passed = 0;
    this.thrower = this.unknownStep = undefined;
  }

  async run(name: string, work: StepWork<unknown>, recover?: StepWork<unknown>): Promise<unknown> {
    const { execution } = this;
    const refusal = execution.refusal ?? this.objectionTo(name);
    if (refusal) throw execution.refuse(refusal);
    this.running = name;
    let key = '';
    let isFirstTry = true;
    let mayHaveCalled = false;
    try {
      const position = await this.advance(name).catch((error: Error) => {
        throw execution.refuse(error);
      });
      const step = this.begun[position];
      if (!step.result) {
        key = stepKey(this.operation!.operationId, name);
        isFirstTry = !step.wasTried;
        step.wasTried = true;
        // Nothing records whether an earlier try read the key, but it can have only as a parameter.
        mayHaveCalled = !!recover || (!isFirstTry && work.length > 0);
        const context = {
          get key(): string {
            mayHaveCalled = true;
            return key;
          },
        };
        const chosen = isFirstTry ? work : (recover ?? work);
        step.result = await this.perform(position, name, () => chosen(context));
      }
      return execution.engine.codec.decode(step.result);
    } catch (error) {
      this.thrower = name;
      if (mayHaveCalled) this.unknownStep = { name, key, isFirstTry };
      throw error;
    } finally {
      this.running = undefined;
    }
  }

  /** Storing an answer ends the operation, and would hide what a skipped step has done. */
  assertAllPassed(): void {
    const skipped = this.begun.at(this.passed);
    if (skipped) throw this.changed(`began "${skipped.name}", and this one ended before it`);
    if (this.running === undefined) return;
    const reason = `The handler ended while the step "${this.running}" ran. Await every step.`;
    throw new IdempotencyException('idempotency_transaction_failed', reason);
  }

  private objectionTo(name: string): Error | undefined {
    if (typeof name !== 'string' || !isScopeName(name)) {
      return misuse(`step() needs a name of 1 to ${MAX_ID_LENGTH} characters.`);
    }
    if (this.execution.phase !== 'running') return cannotBegin(name, HAS_ENDED);
    if (this.running !== undefined) {
      return cannotBegin(
        name,
        `"${this.running}" is still running. Run steps one after another, and never nested.`,
      );
    }
    if (this.thrower !== undefined) {
      return cannotBegin(
        name,
        `"${this.thrower}" threw. Return a decline from it as a value, and branch on that.`,
      );
    }
    if (!this.begun.slice(0, this.passed).some((step) => step.name === name)) return undefined;
    return cannotBegin(
      name,
      'that name has been used. Give each step its own, as in `refund ${item.id}`.',
    );
  }

  /** Resolves to the position of the next step, once its start has been committed. */
  private async advance(name: string): Promise<number> {
    await this.log.prepare?.();
    this.execution.takeKey('step');
    const position = this.passed++;
    const earlier = this.begun.at(position);
    if (!earlier) await this.start(position, name);
    else if (earlier.name !== name) {
      throw this.changed(`began "${earlier.name}" where this one has "${name}"`);
    }
    return position;
  }

  private async start(position: number, name: string): Promise<void> {
    const { engine, origin } = this.execution;
    this.operation ??= {
      operationId: randomUUID(),
      route: origin.operation,
      fingerprint: engine.vault.sealBytes(this.id, 'fingerprint', this.request.fingerprint),
    };
    await this.log.start(this.operation, position, name, this.refusal());
    this.begun[position] = { name };
  }

  private perform(position: number, name: string, work: () => unknown): Promise<Buffer> {
    const { engine, limits } = this.execution;
    const operation = this.operation!;
    const perform = async (): Promise<Buffer> => {
      // Nobody would save the outcome of a call that began after the request's end.
      if (this.execution.phase !== 'running') throw cannotBegin(name, HAS_ENDED);
      const what = `the result of the step "${name}"`;
      const json = await engine.codec.encode(await work(), what).catch((error: unknown) => {
        throw this.execution.refuse(misuse(messageOf(error), error));
      });
      if (json.length > limits.maxResponseBytes)
        throw this.execution.refuse(tooLarge(limits.maxResponseBytes));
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
    return new IdempotencyException('idempotency_steps_changed', reason);
  }
}
