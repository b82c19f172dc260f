import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { brokenRules, MAX_CASES } from './books.js';
import { runChaos, type Plan } from './run.js';

const FULL = { operations: 20_000, rounds: 5 };
const SHORT = { operations: 1_000, rounds: 1 };
// The operations that are sent twice at once are enough to pay twice.
const UNPROTECTED = { operations: 200, rounds: 0 };

const text = { type: 'string' } as const;
const { values } = parseArgs({
  options: {
    short: { type: 'boolean' },
    seed: text,
    operations: text,
    rounds: text,
    latency: text,
    tips: text,
  },
});

function wholeNumber(name: Exclude<keyof typeof values, 'short'>, fallback: number): number {
  const given = values[name];
  if (given === undefined) return fallback;
  if (/^\d{1,15}$/.test(given)) return Number(given);
  throw new Error(`--${name} must be a whole number, not ${JSON.stringify(given)}`);
}

/** Returns the rules that the run broke. */
async function check(plan: Plan): Promise<string[]> {
  console.log(`\nProtection ${plan.protection}, --seed ${plan.seed}`);
  const findings = await runChaos(plan);
  for (const [rule, cases] of Object.entries(findings)) {
    const count = cases.length < MAX_CASES ? cases.length : `${MAX_CASES} or more`;
    console.log(count ? `BROKEN ${rule}: ${count}, such as ${cases[0]}` : `holds  ${rule}`);
  }
  return brokenRules(findings);
}

const size = values.short ? SHORT : FULL;
const plan: Plan = {
  seed: wholeNumber('seed', randomInt(1e9)),
  operations: wholeNumber('operations', size.operations),
  rounds: wholeNumber('rounds', size.rounds),
  processorLatencyMs: wholeNumber('latency', 0),
  tipsPerOrder: wholeNumber('tips', 1),
  protection: 'on',
};
const withProtection = await check(plan);
const without = await check({ ...plan, ...UNPROTECTED, protection: 'off' });

if (withProtection.length > 0) {
  console.error(`\nFAILED with protection on: ${withProtection.join('; ')}.`);
  process.exitCode = 1;
} else if (!without.includes('no order has two payments')) {
  console.error('\nFAILED: the audit found no double payment with protection off.');
  process.exitCode = 1;
} else {
  console.log('\nPassed: every rule holds with protection on, and the audit fails with it off.');
}
