import { Execution } from '../core/execution.js';
import type { RecordId } from '../core/store.js';
import type { Running } from './claim-hooks.js';
import { type Check, describeReply, NO_ROLLBACK, onceOnly, usualAnswer } from './verdicts.js';

const NO_STEPS = { skipped: 'The request has no steps.' };

const stopAt = (step: string) => (running: Running, name: string) =>
  name === step && running.fail();

export const interruptedSteps: Check = async (first, baseline) => {
  if (baseline.steps.length === 0) return NO_STEPS;
  for (const step of baseline.steps) {
    for (const when of baseline.rollsBack ? ['before', 'after'] : ['after']) {
      const [trial, stop] = [await first.another(), stopAt(step)];
      await trial.sendWith(
        when === 'before' ? { beforeStepCommit: stop } : { afterStepCommit: stop },
      );
      await trial.settled();
      const retry = await trial.send();
      const what = `request that was stopped ${when} the commit of step "${step}"`;
      const problem =
        (await onceOnly(trial, baseline, `A ${what}, and its retry,`)) ??
        usualAnswer(retry, baseline, `The retry of a ${what}`);
      if (problem)
        return (
          `${problem} Make each outside call in a step, with that step's key or with { recover }. ` +
          'In countEffects, count the calls that repeat a key once.'
        );
    }
  }
  // Only a stop before the commit shows a call that ignores its key.
  if (!baseline.rollsBack) return NO_ROLLBACK;
};

/** A step's work succeeds and then throws, as an SDK does on a timeout or for a key in use. */
export const unknownOutcome: Check = async (first, baseline) => {
  if (baseline.steps.length === 0) return NO_STEPS;
  for (const step of baseline.steps) {
    for (const statusCode of [undefined, 409]) {
      const trial = await first.another();
      let execution: Execution | undefined;
      const reply = await trial.sendWith({
        beforeStepCommit(_, name) {
          if (name !== step) return;
          execution = Execution.current();
          throw Object.assign(new Error('checkIdempotency() lost this answer'), { statusCode });
        },
      });
      await trial.settled();
      const retry = await trial.send();
      if (!execution?.steps?.unknownStep || (reply.status >= 500 && !retry.replayed)) continue;
      return (
        `The step "${step}" made its call and then threw, and the route ended the operation with ` +
        `${describeReply(reply)}. The call would be forgotten: let the error through as a 5xx.`
      );
    }
  }
};

export const abandonedSteps: Check = async (first, baseline) => {
  if (baseline.steps.length === 0) return NO_STEPS;
  if (!baseline.isResumable) return { skipped: 'The steps are in no @Resumable() method.' };
  for (const step of baseline.steps) {
    const trial = await first.another();
    let id: RecordId | undefined;
    await trial.sendWith({
      afterClaim: (claimed) => (id = claimed),
      afterStepCommit: stopAt(step),
    });
    await trial.settled();
    const what = `request that was abandoned after step "${step}"`;
    const failure = await trial.resume(id!);
    const problem = failure
      ? `Resuming a ${what} failed: ${failure}`
      : await onceOnly(trial, baseline, `A ${what}, and resumed,`);
    const retry = await trial.send();
    if (problem) {
      return `${problem} The method must make all the writes, and need nothing but its arguments.`;
    }
    const late =
      usualAnswer(retry, baseline, `The late retry of a ${what}`) ??
      (await onceOnly(trial, baseline, `A ${what}, resumed and retried,`));
    if (late) return late;
  }
};
