import type { Engine } from './engine.js';
import { tooLarge } from './exception.js';
import { execute, type Job } from './execute.js';
import type { Execution } from './execution.js';
import { type Ending, errorOf } from './fate.js';

interface ValueJob extends Pick<Job, 'origin' | 'limits' | 'identify'> {
  /** Resolves to the bytes to store. */
  work(execution: Execution): Promise<Buffer>;
}

interface ValueResult {
  replayed: boolean;
  body: Buffer;
  /** A person has settled the operation, so the body is the codec's, and not what `work` gave. */
  isSettled?: true;
}

/** `execute` for work whose answer is a value. A failure is rolled back and thrown. */
export async function runOnce(engine: Engine, job: ValueJob): Promise<ValueResult> {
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
  const { status, headers, body, result } = answer;
  if (status >= 400) throw (error as Error | undefined) ?? errorOf(answer);
  if (!headers['content-type']) return { replayed: type !== 'executed', body };
  return { replayed: true, body: result ? Buffer.from(result) : body, isSettled: true };
}
