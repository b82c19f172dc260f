import type { INestApplication } from '@nestjs/common';
import { integer, validated } from '../core/validated.js';
import { type CheckName, CHECKS } from './checks.js';
import { ClaimHooks } from './claim-hooks.js';
import { engineOf } from './engine-of.js';
import { Loopback } from './loopback.js';
import { type Race, type Subject, Trial } from './trial.js';
import { baselineOf } from './verdicts.js';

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
  const engine = engineOf(app, WHERE);
  const loopback = await Loopback.open(app);
  const hooks = new ClaimHooks(await engine.store());
  const newTrial = (): Promise<Trial> => new Trial(options, { engine, loopback, hooks }).begin();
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
    hooks.remove();
    await loopback.close();
  }
}

function assertValid(options: CheckOptions): void {
  const isObject = (value: unknown): boolean => Object(value) === value;
  const isFunction = (value: unknown): boolean => typeof value === 'function';
  const { request, countEffects, race } = validated(WHERE, options, {
    request: ['an object or a function', isObject],
    countEffects: ['a function', isFunction],
    otherClient: ['an object or a function', isObject],
    changedBody: ['a body or a function', (value) => isObject(value) || typeof value === 'string'],
    keyHeader: ["a header's name", (value) => typeof value === 'string'],
    alongside: ['an object or a function', isObject],
    race: [
      'an object with an "invariant" function',
      (value) => isFunction((value as Race | null)?.invariant),
    ],
    commitDelayMs: integer(1, 60_000),
    skip: [
      `a list of some of: ${NAMES.join(', ')}`,
      (value) => Array.isArray(value) && value.every((name: CheckName) => NAMES.includes(name)),
    ],
  });
  if (!request || !countEffects)
    throw new TypeError(`${WHERE} needs "request" and "countEffects".`);
  if (race) {
    validated(`${WHERE}, in "race"`, race, {
      request: ['an object or a function', isObject],
      invariant: ['a function', isFunction],
    });
  }
}
