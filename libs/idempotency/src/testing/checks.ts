import { ignore } from '../core/async.js';
import { differentKeys, racingKeys } from './different-keys.js';
import { abandonedSteps, interruptedSteps, unknownOutcome } from './interruptions.js';
import { isJson } from './loopback.js';
import { isMutation } from './mutation.js';
import {
  type Check,
  describeReply,
  NO_ROLLBACK,
  onceOnly,
  sameAnswer,
  unless,
  usualAnswer,
} from './verdicts.js';

const DUPLICATES = 8;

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
  await trial.sendWith({ beforeCommit: () => trial.hangUp() }).catch(ignore);
  await trial.settled();
  const retry = await trial.send();
  return (
    (await onceOnly(trial, baseline, 'A request whose client hung up, and its retry,')) ??
    usualAnswer(retry, baseline, 'The retry')
  );
};

const changedBody: Check = async (trial) => {
  const given = await trial.resolve(trial.subject.changedBody);
  if (given === undefined && isMutation(trial.request)) {
    return { skipped: 'Set "changedBody" to the mutation with other arguments.' };
  }
  const body = given ?? withOneMore(trial.request.body);
  if (body === undefined) return { skipped: 'The body is not JSON: set "changedBody".' };
  const first = await trial.send();
  const reply = await trial.send({ body });
  const cause =
    (reply.replayed ?? reply.body.equals(first.body))
      ? ' That is the first answer: check the "fingerprint" option.'
      : '';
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
  const effects = await trial.effects();
  const wasReplayed =
    reply.replayed ?? (reply.status === baseline.status && effects === baseline.effects);
  const cause = 'Do both have the same "clientId"?';
  return (
    unless(!wasReplayed, `Another client with the same key got the first's answer. ${cause}`) ??
    unless(reply.status !== 422, `Another client's key met the first's and got 422. ${cause}`) ??
    usualAnswer(reply, baseline, 'The other client, whose request must succeed for this check,') ??
    unless(
      effects === 2 * baseline.effects,
      `Two clients with one key changed the count by ${effects}; one request changes it by ` +
        `${baseline.effects}. Send other systems a step's key or deriveKey(), never the client's ` +
        'own. In countEffects, count the effects of both clients.',
    )
  );
};

const failureBeforeCommit: Check = async (trial, baseline) => {
  if (baseline.rollsBack === false) return NO_ROLLBACK;
  if (!baseline.rollsBack) return 'The request never came to a commit. Is the route @Idempotent()?';
  await trial.sendWith({ beforeCommit: ({ fail }) => fail() });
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
  'interrupted steps': interruptedSteps,
  'unknown outcome': unknownOutcome,
  'abandoned steps': abandonedSteps,
  'different keys': differentKeys,
  'racing keys': racingKeys,
};

export type CheckName = keyof typeof CHECKS;
