import { HttpException } from '@nestjs/common';
import { IdempotencyException, messageOf, misuse, stepsChanged, tooLarge } from './exception.js';
import type { Execution, StepOptions, StepRunner, StepWork } from './execution.js';
import { answerOf, errorOf, isClientError, isFinal } from './fate.js';
import { isScopeName, MAX_ID_LENGTH } from './identity.js';
import type { Entry, Journal } from './journal.js';
import type { FinalAnswer } from './notes.js';
import type { Answer } from './store.js';
import { Undos } from './undo.js';

const HAS_ENDED = 'its request has ended. Await every step.';

/** Marks the result of a method whose steps have undos. */
const HAD_UNDOS = { undos: 'yes' };

function cannotBegin(name: string, why: string): Error {
  return misuse(`The step "${name}" cannot begin: ${why}`);
}

/** Apart from its caller, since V8 keeps a getter in old space, with all that its closure can reach. */
function stepArgument(key: string, call: { isPossible: boolean }): { key: string } {
  return {
    get key(): string {
      call.isPossible = true;
      return key;
    },
  };
}

/** The attempt's call of a `@Resumable()` method. */
interface Method {
  name: string;
  args: Buffer;
  hasEnded?: true;
  /** Its result or its final failure. */
  answer?: Answer;
}

/** The rules of steps: how far one attempt has come, and what it may do next. */
export class Steps implements StepRunner {
  undos: Undos;
  unknownStep?: StepRunner['unknownStep'];
  method?: Method;
  private passed = 0;
  private running?: string;
  private thrower?: string;

  constructor(
    private readonly execution: Execution,
    private readonly journal: Journal,
  ) {
    this.undos = new Undos(execution, journal);
    if (this.hasBegun) execution.takeKey('step');
  }

  get hasBegun(): boolean {
    return this.journal.entries.length > 0 || !!this.journal.resumed;
  }

  get keepsFailure(): boolean {
    return !this.undos.isEmpty || !!this.methodFailure;
  }

  get methodFailure(): Omit<FinalAnswer, 'fingerprint'> | undefined {
    const { name, answer } = this.method ?? {};
    return answer && answer.status >= 400 ? { method: name, answer } : undefined;
  }

  /** The answer that is due whatever this attempt ends with. A method's is for its route to shape. */
  get earlierFailure(): FinalAnswer | undefined {
    const { failure } = this;
    return failure?.method && this.execution.origin.source !== 'resume' ? undefined : failure;
  }

  /** Set once this attempt has come to where an earlier one turned backward. */
  private get failure(): FinalAnswer | undefined {
    const { entries, failure } = this.journal;
    return entries.at(this.passed)?.kind === 'failure' ? failure : undefined;
  }

  rewind(): void {
    this.passed = 0;
    this.thrower = this.unknownStep = this.method = undefined;
    if (!this.undos.isEmpty) this.undos = new Undos(this.execution, this.journal);
  }

  async run(name: string, work: StepWork<unknown>, options: StepOptions): Promise<unknown> {
    const { execution } = this;
    this.stopIfBackward();
    const refusal = execution.refusal ?? this.objectionTo(name);
    if (refusal) throw execution.refuse(refusal);
    this.running = name;
    try {
      const isFirstTry = this.passed === this.journal.entries.length;
      const entry = await this.orRefuse(() => this.advance(name));
      if (!entry.result) await this.perform(entry, work, options, isFirstTry);
      const result = (): unknown => execution.engine.codec.decode(entry.result!);
      const { undo } = options;
      return await this.orRefuse(() => {
        if (undo) this.undos.add(name, (step) => undo(result(), step));
        return result();
      });
    } catch (error) {
      this.thrower = name;
      throw error;
    } finally {
      this.running = undefined;
      this.stopIfBackward();
    }
  }

  async call(
    name: string,
    args: unknown[],
    invoke: (args: unknown[]) => unknown,
  ): Promise<unknown> {
    const { execution, journal } = this;
    const { codec } = execution.engine;
    const label = `@Resumable(${JSON.stringify(name)})`;
    if (this.method || this.passed > 0 || this.running !== undefined) {
      const rule = "It must hold all of its operation's steps, and be called once.";
      throw execution.refuse(misuse(`${label} follows a step or another such method. ${rule}`));
    }
    if (journal.resumed && journal.resumed.method !== name) {
      throw execution.refuse(stepsChanged(`was resumed as "${journal.resumed.method}"`));
    }
    const method: Method = (this.method = { name, args: Buffer.alloc(0) });
    try {
      const kept = journal.resumed?.answer;
      if (kept && kept.status >= 400) throw errorOf(kept);
      if (!kept) {
        // An override or a decorator around the method may have converted the stored arguments again.
        const stored = execution.origin.source === 'resume' ? journal.call?.args : undefined;
        method.args = stored ?? (await this.encode(args, `the arguments of ${label}`));
        // The first call gets what a resumed one would, so that a difference shows at once.
        args = codec.decode(method.args) as unknown[];
      }
      const result =
        kept?.body ?? (await this.encode(await invoke(args), `the result of ${label}`));
      this.stopIfBackward();
      const value = await this.orRefuse(() => codec.decode(result));
      method.answer = kept ?? {
        status: 200,
        headers: this.undos.isEmpty ? {} : HAD_UNDOS,
        body: result,
      };
      return value;
    } catch (thrown) {
      const error = this.failure ? errorOf(this.failure.answer) : thrown;
      if (!isFinal(error, execution)) throw error;
      method.answer = answerOf(error);
      // A late retry gets an SDK's 402 in this form too, and Nest 12 would answer the original with 500.
      throw error instanceof HttpException ? error : errorOf(method.answer, error);
    } finally {
      method.hasEnded = true;
    }
  }

  /** Storing an answer ends the operation, and would hide what a skipped step has done. */
  assertMayStore(status: number): void {
    if (isClientError(status) && this.method?.answer?.headers.undos) {
      throw misuse(
        `A ${status} followed the return of @Resumable("${this.method.name}"). Throw it inside that ` +
          'method, or its undos would not run when it is resumed.',
      );
    }
    const { entries, resumed } = this.journal;
    const next = entries.at(this.passed);
    const skipped = next?.kind === 'step' ? next.name : !this.method && resumed?.method;
    if (skipped) throw stepsChanged(`began "${skipped}", and this one ended before it`);
    const running = this.running ?? (!this.method?.hasEnded && this.method?.name);
    if (!running) return;
    const reason = `The handler ended while the step "${running}" ran. Await every step.`;
    throw new IdempotencyException('idempotency_transaction_failed', reason);
  }

  /** A route may catch its method's final failure and answer anything. The operation has still failed. */
  mustUndo(status: number): boolean {
    const hasFailed = isClientError(status) || !!this.methodFailure;
    return !!this.failure || (hasFailed && !this.undos.isEmpty);
  }

  /** Such an attempt runs only to learn the undos, and has them all now. */
  private stopIfBackward(): void {
    if (this.failure) throw errorOf(this.failure.answer);
  }

  private objectionTo(name: string): Error | undefined {
    if (typeof name !== 'string' || !isScopeName(name)) {
      return misuse(`step() needs a name of 1 to ${MAX_ID_LENGTH} characters.`);
    }
    const { running, thrower, method, journal, passed } = this;
    const isUsed = journal.entries.slice(0, passed).some((step) => step.name === name);
    const why =
      (this.execution.phase !== 'running' && HAS_ENDED) ||
      (running &&
        `"${running}" is still running. Run steps one after another, and never nested.`) ||
      (thrower && `"${thrower}" threw. Return a decline from it as a value, and branch on that.`) ||
      (isUsed && 'that name has been used. Give each step its own, as in `refund ${item.id}`.') ||
      (method?.hasEnded &&
        `@Resumable("${method.name}") has ended. Move the step into that method.`);
    if (why) return cannotBegin(name, why);
    return journal.resumed && stepsChanged(`was resumed as "${journal.resumed.method}"`);
  }

  /** Resolves to the next step, once its start has been committed. */
  private async advance(name: string): Promise<Entry> {
    const { execution, journal, method } = this;
    await journal.log.prepare?.();
    execution.takeKey('step');
    const earlier = journal.entries.at(this.passed++);
    if (earlier?.name === name) return earlier;
    if (earlier) throw stepsChanged(`began "${earlier.name}" where this one has "${name}"`);
    const { limits, unitOfWork } = execution;
    const call = method && {
      name: method.name,
      args: method.args,
      limits,
      settings: unitOfWork?.settings(),
    };
    return journal.start('step', name, call);
  }

  private async perform(
    entry: Entry,
    work: StepWork<unknown>,
    { recover }: StepOptions,
    isFirstTry: boolean,
  ): Promise<void> {
    const { name, key } = entry;
    // Nothing records whether an earlier try read the key, but only a parameter can have given it.
    const call = { isPossible: !!recover || (!isFirstTry && work.length > 0) };
    const step = stepArgument(key, call);
    try {
      await this.journal.perform(entry, this.execution, async () => {
        // Nobody would save the outcome of a call that began after the request's end.
        if (this.execution.phase !== 'running') throw cannotBegin(name, HAS_ENDED);
        const result = await (isFirstTry ? work : (recover ?? work))(step);
        return this.encode(result, `the result of the step ${JSON.stringify(name)}`);
      });
    } catch (error) {
      if (call.isPossible) this.unknownStep = { name, key, isFirstTry };
      throw error;
    }
  }

  private encode(value: unknown, what: string): Promise<Buffer> {
    const { engine, limits } = this.execution;
    return this.orRefuse(async () => {
      const bytes = await engine.codec.encode(value, what).catch((error: unknown) => {
        throw misuse(messageOf(error), error);
      });
      if (bytes.length > limits.maxResponseBytes) throw tooLarge(limits.maxResponseBytes);
      return bytes;
    });
  }

  /** For the library's own part, whose failure a handler could take for that of its work. */
  private async orRefuse<T>(part: () => T | Promise<T>): Promise<T> {
    try {
      return await part();
    } catch (error) {
      throw this.execution.refuse(error as Error);
    }
  }
}
