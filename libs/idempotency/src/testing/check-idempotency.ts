import type { INestApplication } from '@nestjs/common';
import { validated } from '../core/validated.js';
import { type Baseline, type CheckName, CHECKS, describeReply } from './checks.js';
import { engineOf } from './commit-hook.js';
import { Loopback } from './loopback.js';
import { type Subject, Trial } from './trial.js';

export interface CheckOptions extends Subject {
  /** Checks that do not apply, such as `changed body` on a webhook. */
  skip?: CheckName[];
}

export interface CheckReport {
  passed: CheckName[];
  /** Each check that did not run, with the reason. */
  skipped: Partial<Record<CheckName, string>>;
}

const WHERE = 'checkIdempotency()';
const NAMES = Object.keys(CHECKS) as CheckName[];

/**
 * Sends real requests to one route, as careless clients and failing servers would, and rejects with
 * everything that broke. It leaves the effects of those requests behind, so use a test database.
 */
export async function checkIdempotency(
  app: INestApplication,
  options: CheckOptions,
): Promise<CheckReport> {
  assertValid(options);
  const engine = engineOf(app);
  const loopback = await Loopback.open(app);
  const newTrial = (): Promise<Trial> => new Trial(options, engine, loopback).begin();
  try {
    const baseline = await baselineOf(await newTrial());
    const report: CheckReport = { passed: [], skipped: {} };
    const problems: string[] = [];
    for (const name of NAMES) {
      const finding = options.skip?.includes(name)
        ? { skipped: 'It is in "skip".' }
        : await CHECKS[name](await newTrial(), baseline);
      if (finding === undefined) report.passed.push(name);
      else if (typeof finding === 'string') problems.push(`- ${name}: ${finding}`);
      else report.skipped[name] = finding.skipped;
    }
    if (problems.length === 0) return report;
    throw new Error(['The route is not safe to retry:', ...problems].join('\n'));
  } finally {
    await loopback.close();
  }
}

/** With a request that does nothing, every check of the count would pass. */
async function baselineOf(trial: Trial): Promise<Baseline> {
  const reply = await trial.send();
  const effects = await trial.effects();
  if (effects !== 0 && reply.status < 500) return { status: reply.status, effects };
  throw new Error(
    `${WHERE}: the request must succeed and change what "countEffects" counts. ` +
      `It got ${describeReply(reply)} and changed the count by ${effects}.`,
  );
}

function assertValid(options: CheckOptions): void {
  const isObject = (value: unknown): boolean => Object(value) === value;
  const { request, countEffects } = validated(WHERE, options, {
    request: ['an object or a function', isObject],
    countEffects: ['a function', (value) => typeof value === 'function'],
    otherClient: ['an object or a function', isObject],
    changedBody: ['a body or a function', (value) => isObject(value) || typeof value === 'string'],
    keyHeader: ["a header's name", (value) => typeof value === 'string'],
    skip: [
      `a list of some of: ${NAMES.join(', ')}`,
      (value) => Array.isArray(value) && value.every((name: CheckName) => NAMES.includes(name)),
    ],
  });
  if (!request || !countEffects)
    throw new TypeError(`${WHERE} needs "request" and "countEffects".`);
}
