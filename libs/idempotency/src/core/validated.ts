import { inspect } from 'node:util';

export type Rule = [expected: string, accepts: (value: unknown) => boolean];
export type Rules<T> = Record<keyof T, Rule>;

export const integer = (min: number, max: number): Rule => [
  `an integer from ${min} to ${max}`,
  (value) => Number.isInteger(value) && (value as number) >= min && (value as number) <= max,
];

/** Returns the options without their undefined members, so that they can be spread over others. */
export function validated<T extends object>(where: string, options: T, rules: Rules<T>): T {
  if (typeof options !== 'object' || options === null) {
    throw new TypeError(`${where}: the options must be an object.`);
  }
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  for (const [name, value] of given) {
    if (!Object.hasOwn(rules, name)) {
      const known = Object.keys(rules).join(', ');
      throw new TypeError(`${where}: unknown option "${name}". The options are ${known}.`);
    }
    const [expected, accepts] = rules[name as keyof T];
    if (accepts(value)) continue;
    // Objects are not printed: a misplaced connection setting holds a password.
    const shown = inspect(value, { depth: -1 });
    throw new TypeError(`${where}: "${name}" must be ${expected}, not ${shown}.`);
  }
  return Object.fromEntries(given) as T;
}
