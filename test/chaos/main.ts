import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { brokenRules } from './books.js';
import { runChaos, type Plan } from './run.js';

const FULL = { operations: 20_000, rounds: 5 };
const SHORT = { operations: 1_000, rounds: 1 };

const { values } = parseArgs({ options: { short: { type: 'boolean' }, seed: { type: 'string' } } });
if (values.seed !== undefined && !/^\d{1,15}$/.test(values.seed)) {
  throw new Error(`--seed must be a whole number, not ${JSON.stringify(values.seed)}`);
}
const seed = Number(values.seed ?? randomInt(1e9));

/** Returns the rules that the run broke. */
async function check(plan: Plan): Promise<string[]> {
  console.log(`\nProtection ${plan.protection}, --seed ${plan.seed}`);
  const findings = await runChaos(plan);
  for (const [rule, cases] of Object.entries(findings)) {
    console.log(
      cases.length ? `BROKEN ${rule}: ${cases.length}, such as ${cases[0]}` : `holds  ${rule}`,
    );
  }
  return brokenRules(findings);
}

const withProtection = await check({ ...(values.short ? SHORT : FULL), seed, protection: 'on' });
const without = await check({ ...SHORT, seed, protection: 'off' });

if (withProtection.length > 0) {
  console.error(`\nFAILED with protection on: ${withProtection.join('; ')}.`);
  process.exitCode = 1;
} else if (!without.includes('no order has two payments')) {
  console.error('\nFAILED: the audit found no double payment with protection off.');
  process.exitCode = 1;
} else {
  console.log('\nPassed: every rule holds with protection on, and the audit fails with it off.');
}
