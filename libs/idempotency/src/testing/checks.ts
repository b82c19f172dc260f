import { ignore } from '../core/async.js';
import { isJson, type Reply } from './loopback.js';
import type { Trial } from './trial.js';

/** What one undisturbed request does. */
export interface Baseline {
  status: number;
  effects: number;
}

/** What broke, if anything did. */
type Problem = string | undefined;

type Check = (trial: Trial, baseline: Baseline) => Promise<Problem | { skipped: string }>;

const DUPLICATES = 8;

export function describeReply({ status, body }: Reply): string {
  return `${status} ${JSON.stringify(body.toString('utf8', 0, 200))}`;
}

function unless(holds: boolean, problem: string): Problem {
  return holds ? undefined : problem;
}

async function onceOnly(trial: Trial, baseline: Baseline, what: string): Promise<Problem> {
  const effects = await trial.effects();
  const problem = `${what} changed the count by ${effects}; one request changes it by ${baseline.effects}.`;
  return unless(effects === baseline.effects, problem);
}

function sameAnswer(first: Reply, again: Reply): Problem {
  return unless(
    again.replayed && again.status === first.status && again.body.equals(first.body),
    `The first answer, ${describeReply(first)}, was not replayed. A retry got ${describeReply(again)}.`,
  );
}

function usualAnswer(reply: Reply, { status }: Baseline, who: string): Problem {
  return unless(reply.status === status, `${who} got ${describeReply(reply)}, not ${status}.`);
}

const retries: Check = async (trial, baseline) => {
  const [first, second, third] = [await trial.send(), await trial.send(), await trial.send()];
  return (
    usualAnswer(first, baseline, 'A new key') ??
    (await onceOnly(trial, baseline, 'Three tries with one key')) ??
    sameAnswer(first, second) ??
    sameAnswer(first, third)
  );
};

const concurrentDuplicates: Check = async (trial, baseline) => {
  const replies = await Promise.all(Array.from({ length: DUPLICATES }, () => trial.send()));
  const answered = replies.filter(({ status }) => status !== 409);
  const [first, ...others] = answered.sort((a, b) => Number(a.replayed) - Number(b.replayed));
  return (
    (await onceOnly(trial, baseline, `${DUPLICATES} requests at once with one key`)) ??
    others.map((other) => sameAnswer(first, other)).find(Boolean)
  );
};

const lostAnswer: Check = async (trial, baseline) => {
  await trial.sendWith(() => trial.loopback.hangUp()).catch(ignore);
  await trial.settled();
  const retry = await trial.send();
  return (
    (await onceOnly(trial, baseline, 'A request whose client hung up, and its retry,')) ??
    usualAnswer(retry, baseline, 'The retry')
  );
};

const changedBody: Check = async (trial) => {
  const body = (await trial.resolve(trial.subject.changedBody)) ?? withOneMore(trial.request.body);
  if (body === undefined) return { skipped: 'The body is not JSON: set "changedBody".' };
  await trial.send();
  const reply = await trial.send({ body });
  const cause = reply.replayed ? ' That is the first answer: check the "fingerprint" option.' : '';
  return unless(
    reply.status === 422,
    `The same key with another body got ${describeReply(reply)}, not 422.${cause}`,
  );
};

function withOneMore(body: unknown = {}): object | undefined {
  if (Array.isArray(body)) return [...(body as unknown[]), null];
  return isJson(body) ? { ...body, changedByCheckIdempotency: true } : undefined;
}

const secondClient: Check = async (trial, baseline) => {
  const changes = await trial.resolve(trial.subject.otherClient);
  if (!changes) return { skipped: 'Set "otherClient".' };
  await trial.send();
  const reply = await trial.send(changes);
  const cause = 'Do both have the same "clientId"?';
  return (
    unless(!reply.replayed, `Another client with the same key got the first's answer. ${cause}`) ??
    unless(reply.status !== 422, `Another client's key met the first's and got 422. ${cause}`) ??
    usualAnswer(reply, baseline, 'The other client, whose request must succeed for this check,')
  );
};

const failureBeforeCommit: Check = async (trial, baseline) => {
  let isTransaction: boolean | undefined;
  await trial.sendWith(async (claim, rollsBack) => {
    isTransaction = rollsBack;
    if (!isTransaction) return;
    await claim.abandon();
    throw new Error('checkIdempotency() made this commit fail on purpose');
  });
  if (isTransaction === false) return { skipped: 'This store rolls nothing back.' };
  if (!isTransaction) return 'The request never came to a commit. Is the route @Idempotent()?';
  const survived = await trial.effects();
  const retry = await trial.send();
  // An outside call made with deriveKey() survives too, but the retry does not repeat it.
  const problem =
    (await onceOnly(trial, baseline, 'A request that was rolled back, and its retry,')) ??
    usualAnswer(retry, baseline, 'The retry of a request that was rolled back');
  if (!problem || survived === 0) return problem;
  return (
    `${problem} The rollback left the count changed by ${survived}, ` +
    "so the handler acts outside the request's transaction: through a second data source, " +
    'outsideTransaction(), or an outside call without deriveKey().'
  );
};

export const CHECKS = {
  retries,
  'concurrent duplicates': concurrentDuplicates,
  'lost answer': lostAnswer,
  'changed body': changedBody,
  'second client': secondClient,
  'failure before commit': failureBeforeCommit,
};

export type CheckName = keyof typeof CHECKS;
