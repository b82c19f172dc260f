import { parseArgs } from 'node:util';

const FULL = {
  // Two processes of one program differ in speed by up to a tenth, for as long as they live.
  processes: 3,
  rounds: 18,
  // Single rounds differ by a seventh, so a gap of a few hundredths needs many.
  closeRounds: 90,
  maxRounds: 180,
  turnMs: 500,
  // The JIT needs about this many requests. A slow contender stops at the time.
  warmUpRequests: 20_000,
  warmUpMs: 10_000,
  slowConnections: 200,
  countedRequests: 320,
  storedKeys: 5_000_000,
  expiredKeys: 1_000_000,
  sizedKeys: 5_000,
};
const QUICK = {
  processes: 1,
  rounds: 1,
  closeRounds: 1,
  maxRounds: 1,
  turnMs: 50,
  warmUpRequests: 100,
  warmUpMs: 0,
  slowConnections: 20,
  countedRequests: 32,
  storedKeys: 5_000,
  expiredKeys: 2_500,
  sizedKeys: 100,
};

/** Enough to see that the app, the installs and the counts still work. */
const FEW = [
  'first-call',
  'realistic',
  'peer-replay',
  'slow-steps',
  'step-round-trips',
  'sealing',
  'round-trips',
];

const usage = (usual, large) => `Usage: npm run bench -- [options]
  --only a,b    Some of: ${[...usual, ...large].join(', ')}
  --large       Adds those that write gigabytes: ${large.join(', ')}
  --rounds n    Default: ${FULL.rounds} to ${FULL.maxRounds}, until every median repeats
  --seconds n   Of each contender's turn in a round. Default: ${FULL.turnMs / 1000}
  --profile     Adds a profile of the app
  --quick       Checks the counts of a few scenarios, or of all with --large. Its speeds mean nothing`;

/** What to run, from the command line. */
export function readPlan(usual, large) {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }];
  const { values } = parseArgs({
    options: {
      ...{ only: text, rounds: text, seconds: text },
      ...{ large: flag, profile: flag, quick: flag, help: flag },
    },
  });
  const { only, rounds, seconds, profile, quick, help } = values;
  const byDefault = quick && !values.large ? FEW : usual;
  const scenarios = [
    ...new Set([...(only?.split(',') ?? byDefault), ...(values.large ? large : [])]),
  ];
  const plan = { ...(quick ? QUICK : FULL), scenarios, profile, quick };
  if (rounds) plan.rounds = plan.closeRounds = plan.maxRounds = Number(rounds);
  if (seconds) plan.turnMs = seconds * 1000;

  const isKnown = (name) => usual.includes(name) || large.includes(name);
  if (help || !(scenarios.every(isKnown) && plan.rounds >= 1 && plan.turnMs > 0)) {
    console.error(usage(usual, large));
    process.exit(help ? 0 : 2);
  }
  return plan;
}
