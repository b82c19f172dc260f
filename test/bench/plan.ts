import { parseArgs } from 'node:util';

const FULL = {
  rounds: 15,
  turnMs: 1_000,
  warmUpMs: 10_000,
  storedKeys: 5_000_000,
  expiredKeys: 1_000_000,
  sizedKeys: 10_000,
};
const QUICK = {
  rounds: 1,
  turnMs: 100,
  warmUpMs: 100,
  storedKeys: 5_000,
  expiredKeys: 2_500,
  sizedKeys: 200,
};

const usage = (names) => `Usage: npm run bench -- [options]
  --only a,b    Some of: ${names.join(', ')}
  --rounds n    Default: ${FULL.rounds}
  --seconds n   Of each contender's turn in a round. Default: ${FULL.turnMs / 1000}
  --profile     Adds CPU time per request and a profile of the app (Linux)
  --quick       Small and short: checks the counts, and judges no speed`;

/** What to run, from the command line. */
export function readPlan(names) {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }];
  const { only, rounds, seconds, profile, quick, help } = parseArgs({
    options: { only: text, rounds: text, seconds: text, profile: flag, quick: flag, help: flag },
  }).values;
  const plan = { ...(quick ? QUICK : FULL), scenarios: only?.split(',') ?? names, profile, quick };
  if (rounds) plan.rounds = Number(rounds);
  if (seconds) plan.turnMs = seconds * 1000;

  const isKnown = (name) => names.includes(name);
  if (help || !(plan.scenarios.every(isKnown) && plan.rounds >= 1 && plan.turnMs > 0)) {
    console.error(usage(names));
    process.exit(help ? 0 : 2);
  }
  return plan;
}
