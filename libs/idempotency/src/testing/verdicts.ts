import type { Reply } from './loopback.js';
import type { Trial } from './trial.js';

/** What one undisturbed request does. */
interface Baseline {
  status: number;
  effects: number;
  steps: string[];
  isResumable?: boolean;
  /** Whether the store undoes the effects of a request that fails; unknown if nothing committed. */
  rollsBack?: boolean;
}

/** What broke, if anything did. */
type Problem = string | undefined;

export type Check = (trial: Trial, baseline: Baseline) => Promise<Problem | { skipped: string }>;

export const NO_ROLLBACK = { skipped: 'This store rolls nothing back.' };

export function describeReply({ status, body }: Reply): string {
  return `${status} ${JSON.stringify(body.toString('utf8', 0, 200))}`;
}

export function unless(holds: boolean, problem: string): Problem {
  return holds ? undefined : problem;
}

export async function onceOnly(trial: Trial, baseline: Baseline, what: string): Promise<Problem> {
  const effects = await trial.effects();
  const problem = `${what} changed the count by ${effects}; one request changes it by ${baseline.effects}.`;
  return unless(effects === baseline.effects, problem);
}

export function sameAnswer(first: Reply, again: Reply): Problem {
  return unless(
    again.replayed !== false && again.status === first.status && again.body.equals(first.body),
    `The first answer, ${describeReply(first)}, was not replayed. A retry got ${describeReply(again)}.`,
  );
}

export function usualAnswer(reply: Reply, { status }: Baseline, who: string): Problem {
  return unless(reply.status === status, `${who} got ${describeReply(reply)}, not ${status}.`);
}

/** With a request that does nothing, every check of the count would pass. */
export async function baselineOf(trial: Trial, option = 'request'): Promise<Baseline> {
  const seen: Pick<Baseline, 'steps' | 'isResumable' | 'rollsBack'> = { steps: [] };
  const reply = await trial.sendWith({
    beforeStep: ({ call }) => void (seen.isResumable = !!call),
    afterStepCommit: (_, name) => void seen.steps.push(name),
    beforeCommit: ({ rollsBack }) => void (seen.rollsBack = rollsBack),
  });
  const effects = await trial.effects();
  if (effects !== 0 && reply.status < 400) return { status: reply.status, effects, ...seen };
  throw new Error(
    `checkIdempotency(): "${option}" must succeed and change what "countEffects" counts. ` +
      `It got ${describeReply(reply)} and changed the count by ${effects}.`,
  );
}
