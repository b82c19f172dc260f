import type { Engine } from './engine.js';
import { tooLarge } from './exception.js';
import { execute, type Job } from './execute.js';
import type { Execution } from './execution.js';
import type { Ending } from './fate.js';

interface ValueJob extends Pick<Job, 'origin' | 'limits' | 'identify'> {
  /** Resolves to the bytes to store. */
  work(execution: Execution): Promise<Buffer>;
}

/** `execute` for work whose answer is a value. A failure is undone, not stored, and thrown. */
export async function runOnce(
  engine: Engine,
  job: ValueJob,
): Promise<{ replayed: boolean; body: Buffer }> {
  const { origin, limits } = job;
  const run = async (execution: Execution): Promise<Ending> => {
    try {
      const body = await execution.run(() => job.work(execution));
      if (body.length > limits.maxResponseBytes) throw tooLarge(limits.maxResponseBytes);
      return { how: 'returned', answer: { status: 200, headers: {}, body } };
    } catch (error) {
      return { how: 'threw', error: execution.explain(error) };
    }
  };
  const identify: Job['identify'] = (execution) => job.identify(execution);
  const { type, answer, error } = await execute(engine, { origin, limits, identify, run });
  if (!answer) throw error;
  return { replayed: type !== 'executed', body: answer.body };
}
