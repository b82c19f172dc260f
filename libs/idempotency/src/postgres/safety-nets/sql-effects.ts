import { keepNames, namesIn, rewrite } from './sql-scanner.js';

/** `local` ends with the transaction. `unknown` is decided only when the statement runs. */
export type Lifetime = 'local' | 'session' | 'unknown';

/**
 * What a piece of SQL may do besides reading and writing rows. These are only candidates:
 * whether a setting changed, and to what, is read from Postgres.
 */
export interface SqlEffects {
  /** A name is undefined when the SQL computes it, and `all` for `RESET ALL`. */
  settings: { name: string | undefined; lifetime: Lifetime }[];
  /** The `ON COMMIT` action of each temporary table that it creates. */
  temporaryTables: ('drop' | 'delete' | 'preserve')[];
  setsConstraints: boolean;
  unlocks: boolean;
  outlivesTransaction: boolean;
  calls: string[];
}

// In a function's body, a command may also follow a keyword, or open a string for EXECUTE.
const START = String.raw`(?:^|[;'$]|\b(?:begin|atomic|then|else|loop)\b)\s*`;
const SET = new RegExp(
  String.raw`${START}(?:set|reset)\s+(?:(local|session)\s+(?!authorization))?(session\s+authorization|time\s+zone|[\w."]+(?![\w."%'$]))?`,
  'gi',
);
const LASTING = new RegExp(
  String.raw`${START}(?:listen|prepare)\b|\bwith\s+hold\b|\bpg_(?:try_)?advisory_lock`,
  'i',
);
const TEMPORARY = /\b(?:create|into)\s+(?:\w+\s+){0,4}?(?:temp(?:orary)?\s|pg_temp\.)[^;]*/gi;

/** Stands for settings that cannot be listed, and that last for the session if there are any. */
export const ANY_SETTING = '*';

/** What `SET` calls by another name than `set_config()` does. */
const ALIASES = new Map([
  ['time zone', 'timezone'],
  ['session authorization', 'session_authorization'],
  ['schema', 'search_path'],
  ['names', 'client_encoding'],
  ['xml', 'xmloption'],
]);

/** `code` is what `scan()` has made of `sql`. */
export function effectsOfStatement(
  sql: string,
  code: string,
  values: readonly unknown[] = [],
): SqlEffects {
  if (!/(?:^|;)\s*do\b/i.test(code)) return effectsOf(code, values);
  return effectsOfBody(rewrite(sql, (literal) => `; ${contentOf(literal)};`));
}

/** Strings are code only in a function that can run them. */
export function effectsOfBody(body: string): SqlEffects {
  const code = rewrite(body, keepNames);
  if (!/\bexecute\b/i.test(code)) return effectsOf(code, []);
  return effectsOf(rewrite(body, String).replace(/''([\w.]+)''/g, "'$1'"), []);
}

export function hasEffects(effects: SqlEffects): boolean {
  const { settings, temporaryTables, setsConstraints, unlocks, outlivesTransaction } = effects;
  const count = settings.length + temporaryTables.length;
  return count > 0 || setsConstraints || unlocks || outlivesTransaction;
}

function contentOf(literal: string): string {
  const tagLength = literal[0] === '$' ? literal.indexOf('$', 1) + 1 : 0;
  if (tagLength) return literal.slice(tagLength, -tagLength);
  return literal.slice(literal.indexOf("'") + 1, -1).replaceAll("''", "'");
}

function effectsOf(code: string, values: readonly unknown[]): SqlEffects {
  const effects: SqlEffects = {
    settings: [],
    temporaryTables: [...code.matchAll(TEMPORARY)].map(([text]) =>
      /\bon\s+commit\s+drop\b/i.test(text)
        ? 'drop'
        : /\bon\s+commit\s+delete\b/i.test(text)
          ? 'delete'
          : 'preserve',
    ),
    setsConstraints: false,
    unlocks: /\bpg_advisory_unlock/i.test(code),
    outlivesTransaction: LASTING.test(code),
    calls: namesIn(code).calls,
  };
  for (const [, scope, target] of code.matchAll(SET)) {
    const word = target?.toLowerCase().replaceAll('"', '').replace(/\s+/, ' ');
    const lifetime = scope?.toLowerCase() === 'local' ? 'local' : 'session';
    if (word === 'constraints') effects.setsConstraints = true;
    // With neither a scope nor a name, this is most often a piece of a computed UPDATE.
    else if (!word && !scope) effects.settings.push({ name: ANY_SETTING, lifetime });
    else if (word === 'characteristics') effects.settings.push({ name: ANY_SETTING, lifetime });
    // Postgres ends SET TRANSACTION with a savepoint by itself.
    else if (!word?.startsWith('transaction')) {
      effects.settings.push({ name: word && (ALIASES.get(word) ?? word), lifetime });
    }
  }
  for (const call of code.matchAll(/\bset_config"?\s*\(/gi)) {
    const [name, , isLocal = ''] = argumentsAt(code, call.index + call[0].length).map((argument) =>
      constantOf(argument, values),
    );
    const lifetime = /^t(rue)?$/.test(isLocal)
      ? 'local'
      : /^f(alse)?$/.test(isLocal)
        ? 'session'
        : 'unknown';
    effects.settings.push({ name, lifetime });
  }
  return effects;
}

function argumentsAt(code: string, start: number): string[] {
  const found: string[] = [];
  const marks = /'[^']*'|[()[\],]/g;
  marks.lastIndex = start;
  for (let depth = 0, mark; depth >= 0 && (mark = marks.exec(code));) {
    if ('(['.includes(mark[0])) depth++;
    else if (')]'.includes(mark[0])) depth--;
    if (depth < 0 || (depth === 0 && mark[0] === ',')) {
      found.push(code.slice(start, mark.index));
      start = marks.lastIndex;
    }
  }
  return found;
}

/** The value of an argument that is a literal or a parameter, in lower case. */
function constantOf(argument: string, values: readonly unknown[]): string | undefined {
  const [, text, word, position] =
    /^(?:'([\w.]+)'|(true|false)|\$(\d+))(?:\s*::\s*\w+)?$/i.exec(argument.trim()) ?? [];
  const value = position ? values[Number(position) - 1] : (text ?? word);
  const isConstant = typeof value === 'string' || typeof value === 'boolean';
  return isConstant ? String(value).toLowerCase() : undefined;
}
