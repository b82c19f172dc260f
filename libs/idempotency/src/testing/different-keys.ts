// Faults that the library cannot see, because work passes between requests by a timer or a network.
import { inspect } from 'node:util';
import { deferred, within } from '../core/async.js';
import type { Reply } from './loopback.js';
import type { Race, Subject, Trial } from './trial.js';
import { baselineOf, type Check, describeReply, NO_ROLLBACK, unless } from './verdicts.js';

const KEYS = 4;
const COMMIT_DELAY_MS = 500;
const NO_COMMIT = { skipped: 'The request never came to a commit.' };
const WHAT_RAN = 'Requests with different keys ran at once, and some were rolled back and retried.';
const SHARED_WORK =
  "A queue, limiter or batcher may be running one request's writes in another's transaction: " +
  'wrap each job in AsyncResource.bind() as it is queued.';

/** One after the other, since a `request` function may write. */
async function newTrials(first: Trial, request?: Subject['request']): Promise<Trial[]> {
  const trials = [];
  while (trials.length < KEYS) trials.push(await first.another(request));
  return trials;
}

/**
 * Sends all at once, and keeps each transaction open until every request has come to its commit or
 * been answered. Under a lock that lasts until the commit they never all do, so the wait has a limit.
 */
function sendWithLateCommits(
  trials: Trial[],
  isRolledBack: (trial: Trial) => boolean = () => false,
): Promise<Reply[]> {
  const { commitDelayMs = COMMIT_DELAY_MS } = trials[0].subject;
  const firstClaim = deferred();
  const arrived = new Set<Trial>();
  const allArrived = deferred();
  const arrive = (trial: Trial): void => {
    if (arrived.add(trial).size === trials.length) allArrived.resolve();
  };
  const send = (trial: Trial): Promise<Reply> =>
    trial.sendWith({
      afterClaim: () => firstClaim.resolve(),
      async beforeCommit({ fail }) {
        const isDoomed = isRolledBack(trial);
        arrive(trial);
        await within(commitDelayMs, allArrived.promise);
        if (isDoomed) await fail();
      },
    });
  return Promise.all(
    trials.map(async (trial, index) => {
      // A route with no key to claim would be through the queue before the others had come to it.
      if (index >= KEYS) await within(commitDelayMs, firstClaim.promise);
      return send(trial).finally(() => arrive(trial));
    }),
  );
}

export const differentKeys: Check = async (first, baseline) => {
  if (!baseline.rollsBack) return baseline.rollsBack === false ? NO_ROLLBACK : NO_COMMIT;
  const { alongside } = first.subject;
  const neighbour = alongside && (await baselineOf(await first.another(alongside), 'alongside'));

  // Both halves take their turn, since a lost write and a surviving one can cancel out in the count.
  for (const half of [0, 1]) {
    const own = await newTrials(first);
    const trials = alongside ? [...own, ...(await newTrials(first, alongside))] : own;
    const before = await first.effects();
    const rolledBack = new Set<Trial>();
    let commits = 0;
    const replies = await sendWithLateCommits(
      trials,
      (trial) => commits++ % 2 === half && !!rolledBack.add(trial),
    );
    await first.settled();

    let expected = 0;
    for (const [index, trial] of trials.entries()) {
      const usual = neighbour && !own.includes(trial) ? neighbour : baseline;
      // Only a protected route may ask for a retry.
      const mayRetry = usual.rollsBack && replies[index].status === 503;
      // An outside call or a step outlives a rollback, so only after the retry must the count be right.
      const reply = rolledBack.has(trial) || mayRetry ? await trial.send() : replies[index];
      if (reply.status >= 500)
        return `${WHAT_RAN} One ended in ${describeReply(reply)}. ${SHARED_WORK}`;
      if (reply.status === usual.status) expected += usual.effects;
    }
    const effects = (await first.effects()) - before;
    if (effects !== expected) {
      return `${WHAT_RAN} They changed the count by ${effects}; those that succeeded should change it by ${expected}. ${SHARED_WORK}`;
    }
  }
};

export const racingKeys: Check = async (first) => {
  const { race } = first.subject;
  if (!race) return { skipped: 'Set "race".' };
  const trials = await newTrials(first, race.request);
  if (!(await holds(race, 0))) return 'The invariant does not hold even before the race.';

  const replies = await sendWithLateCommits(trials);
  await first.settled();
  const successes = replies.filter(({ status }) => status < 400).length;
  if (successes === 0) {
    return `No request of the race succeeded, so it proves nothing. One got ${describeReply(replies[0])}.`;
  }
  return unless(
    await holds(race, successes),
    `${KEYS} requests with different keys raced, ${successes} succeeded, and the invariant no longer holds. ` +
      'A lock that the handler releases is free before its writes commit: lock a row in Postgres instead.',
  );
};

async function holds({ invariant }: Race, successes: number): Promise<boolean> {
  const verdict: unknown = await invariant({ successes });
  if (typeof verdict === 'boolean') return verdict;
  throw new TypeError(
    `checkIdempotency(): "invariant" must give true or false, not ${inspect(verdict, { depth: 0 })}.`,
  );
}
