import { isDate } from 'node:util/types';
import { validateCronExpression } from 'cron';
import { DAY_MS } from '../core/limits.js';
import { isScopeName, MAX_ID_LENGTH } from '../core/identity.js';
import { ISOLATION_LEVELS } from '../core/store.js';
import type { UnfinishedQuery } from '../core/unfinished.js';
import { integer, type Rule, type Rules, validated } from '../core/validated.js';
import type {
  IdempotencyModuleOptions,
  IdempotentOptions,
  LimitOptions,
  SharedOptions,
} from '../core/options.js';

/** Below what Node's timers and Postgres's timeouts can hold, which is 2^31 ms. */
const MAX_WAIT_MS = 20 * DAY_MS;

/** Postgres sends a body as text, and V8's strings end near 512 MiB. */
const MAX_RESPONSE_BYTES = 256 * 2 ** 20;

const isFunction = (value: unknown): boolean => typeof value === 'function';
const isName = (value: unknown): boolean => typeof value === 'string' && isScopeName(value);
const isHeaderName = (value: unknown): boolean =>
  typeof value === 'string' && /^[\w!#$%&'*+.^`|~-]+$/.test(value);
const hasMethods = (value: unknown, ...names: string[]): boolean =>
  names.every((name) => isFunction((Object(value) as Record<string, unknown>)[name]));

const A_FUNCTION: Rule = ['a function', isFunction];
const A_NAME = `text of 1 to ${MAX_ID_LENGTH} characters`;

export const LIMIT_RULES: Rules<LimitOptions> = {
  ttlMs: integer(1, 36_500 * DAY_MS),
  waitMs: integer(0, MAX_WAIT_MS),
  timeoutMs: integer(1, MAX_WAIT_MS),
  maxResponseBytes: integer(1, MAX_RESPONSE_BYTES),
  isolationLevel: [
    `one of ${ISOLATION_LEVELS.join(', ')}`,
    (value) => ISOLATION_LEVELS.some((level) => level === value),
  ],
};

export const STEP_RULES = { recover: A_FUNCTION, undo: A_FUNCTION };

export const UNFINISHED_RULES: Rules<UnfinishedQuery> = {
  olderThanMs: integer(0, 36_500 * DAY_MS),
  limit: integer(1, 10_000),
  clientId: [
    `${A_NAME}, an integer or a list`,
    (value) => isScopeName(value) || Array.isArray(value),
  ],
  after: [
    'an entry of an earlier list',
    (value) => isDate((Object(value) as { startedAt?: unknown }).startedAt),
  ],
};

const SHARED_RULES: Rules<SharedOptions> = {
  ...LIMIT_RULES,
  clientId: [`a function or ${A_NAME}`, (value) => isFunction(value) || isName(value)],
  key: ["a function or a header's name", (value) => isFunction(value) || isHeaderName(value)],
  required: ['true or false', (value) => typeof value === 'boolean'],
  fingerprint: A_FUNCTION,
  vary: ['a list of header names', (value) => Array.isArray(value) && value.every(isHeaderName)],
  storeIf: A_FUNCTION,
  onDeadLetter: A_FUNCTION,
  maxAttempts: integer(1, 1_000_000),
};

const DECORATOR_RULES: Rules<IdempotentOptions> = { ...SHARED_RULES, consumer: [A_NAME, isName] };

const MODULE_RULES: Rules<IdempotencyModuleOptions> = {
  ...SHARED_RULES,
  dataSource: [
    'a name or a DataSource',
    (value) => isName(value) || hasMethods(value, 'createQueryRunner'),
  ],
  pool: ['a pg.Pool', (value) => hasMethods(value, 'connect', 'query', '_pulseQueue')],
  clients: ['a list of Prisma, Drizzle and Kysely clients', Array.isArray],
  store: [
    'a store, with claim(), find() and forget()',
    (value) => hasMethods(value, 'claim', 'find', 'forget'),
  ],
  prune: [
    'a cron expression or false',
    (value) =>
      value === false || (typeof value === 'string' && validateCronExpression(value).valid),
  ],
  resumeAfterMs: [
    `an integer from 1 to ${MAX_WAIT_MS}, or false`,
    (value) => value === false || integer(1, MAX_WAIT_MS)[1](value),
  ],
  onOutcome: A_FUNCTION,
  maxInFlight: integer(1, 1_000_000),
  // The vault checks it, since an error from here would print the value.
  encryption: ['an object', () => true],
  docsUrl: [
    'an http or https URL',
    (value) => typeof value === 'string' && /^https?:\/\//.test(value) && URL.canParse(value),
  ],
};

function assertNotBoth<T>(where: string, options: T, a: keyof T & string, b: keyof T & string): T {
  if (options[a] && options[b]) throw new TypeError(`${where}: set "${a}" or "${b}", not both.`);
  return options;
}

export function validModuleOptions(options: IdempotencyModuleOptions): IdempotencyModuleOptions {
  const where = 'IdempotencyModule';
  const valid = validated(where, options, MODULE_RULES);
  if (valid.clients && !valid.pool)
    throw new TypeError(`${where}: "clients" needs the "pool" that they use.`);
  assertNotBoth(where, valid, 'store', 'pool');
  assertNotBoth(where, valid, 'pool', 'dataSource');
  return assertNotBoth(where, valid, 'store', 'dataSource');
}

export function validDecoratorOptions(
  where: string,
  options: IdempotentOptions,
): IdempotentOptions {
  return assertNotBoth(where, validated(where, options, DECORATOR_RULES), 'consumer', 'clientId');
}
