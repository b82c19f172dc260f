import { AsyncLocalStorage } from 'node:async_hooks';
import { IdempotencyException, messageOf, stepsChanged } from './exception.js';
import { Execution, type StepWork } from './execution.js';
import type { Journal } from './journal.js';
import type { FinalAnswer } from './notes.js';
import type { TimedClaim } from './timed-claim.js';
import type { Terms } from './unit-of-work.js';

/** The undos of the finished steps that one attempt has passed. */
export class Undos {
  private readonly lastFirst: { name: string; work: StepWork<unknown> }[] = [];
  /** The handler has ended when they run, so its tenant and the like are kept from its last step. */
  private handler?: Pick<Terms, 'settings'> & {
    inContext: ReturnType<typeof AsyncLocalStorage.snapshot>;
  };

  constructor(
    private readonly execution: Execution,
    private readonly journal: Journal,
  ) {}

  get isEmpty(): boolean {
    return this.lastFirst.length === 0;
  }

  add(step: string, work: StepWork<unknown>): void {
    this.lastFirst.unshift({ name: `undo ${step}`, work });
    const settings = this.execution.unitOfWork?.settings();
    this.handler = { settings, inContext: AsyncLocalStorage.snapshot() };
  }

  /** Turns the operation backward, and runs each undo that has not finished, as a step. */
  async run(claim: TimedClaim, failure: FinalAnswer, keepsWrites: boolean): Promise<void> {
    const { journal, lastFirst } = this;
    const { engine, origin, limits, id, takeLock } = this.execution;
    const begun = journal.entries.filter(({ kind }) => kind === 'undo');
    const missing = begun.find(({ name }, index) => lastFirst[index]?.name !== name);
    if (missing) throw stepsChanged(`began "${missing.name}", which this one lacks or has moved`);

    // An execution of their own keeps out whatever the handler has left running.
    const execution = new Execution(engine, origin, limits);
    const { settings, inContext = AsyncLocalStorage.snapshot() } = this.handler ?? {};
    const store = await engine.store();
    execution.unitOfWork = store.begin?.({ ...limits, settings, mayJoin: false });
    [execution.id, execution.takeLock, execution.phase] = [id, takeLock, 'running'];
    const undoAll = async (): Promise<void> => {
      for (const { name, work } of lastFirst) {
        const entry =
          journal.entries.find((each) => each.kind === 'undo' && each.name === name) ??
          (await journal.start('undo', name));
        if (entry.result) continue;
        await journal.perform(entry, execution, async () => {
          await execution.asHandler(() => work({ key: entry.key }));
          if (execution.refusal) throw execution.refusal;
          return Buffer.alloc(0);
        });
      }
    };
    try {
      await claim.inTime(journal.turn(failure, keepsWrites, execution.unitOfWork));
      await claim.inTime(inContext(() => execution.attempt(undoAll)));
      execution.phase = 'committed';
    } catch (error) {
      execution.phase = 'failed';
      if (error instanceof IdempotencyException && error.getStatus() >= 500) throw error;
      const reason = `The step "${journal.entries.at(-1)!.name}" threw: ${messageOf(error)}`;
      throw new IdempotencyException('idempotency_step_unfinished', reason, error);
    }
  }
}
