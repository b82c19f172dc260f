import type { SqlKind } from '../transaction/hooks.js';

/** What the text of a statement shows, before the catalog has said what its names are. */
export interface SqlText {
  kind: SqlKind;
  /** The text without comments, and with a `?` for each string that is more than a name. */
  code: string;
  /** Every identifier. The value is true if it always stood bare, and so may be a keyword. */
  names: Map<string, boolean>;
  /** The identifiers that stand before a parenthesis. */
  calls: string[];
  /** It is one query, and no command on a cursor. */
  isOneQuery: boolean;
  hasSelect: boolean;
  /** It runs code that its text does not show. */
  runsCode: boolean;
  /** It only adds the rows that it lists. */
  isInsertOfValues: boolean;
}

const OPENING = /--|\/\*|(?<![\w$])(?:e'|\$(?:[a-z_]\w*)?\$)|["']/gi;
const NAME =
  /(\binto\s+(?:(?:"[^"]*"|\w+)\.)?|\.\s*)?(?:"([^"]*)"|([a-z_\x80-\uffff][\w$\x80-\uffff]*))(\s*\()?/gi;

const CONTROL =
  /(?:^|;)\s*(?:BEGIN|START\s+TRANSACTION|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(?:\s+\w+)?\s+TO\b))\b/i;
const SAVEPOINT = /(?:^|;)\s*(?:SAVEPOINT|RELEASE|ROLLBACK|SET\s+TRANSACTION)\b/i;
const SETTING = /^\s*(?:(?:RE)?SET\s|SELECT\s+set_config\b)[^;]*;?\s*$/i;
const QUERY = /^[\s(]*(?:SELECT|WITH|VALUES|TABLE|SHOW|EXPLAIN)\b/i;
const CURSOR = /^\s*(?:DECLARE|FETCH|MOVE|CLOSE)\b/i;
const WRITE = /(?<![.\w])(?:INTO|UPDATE|DELETE|CREATE|EXECUTE|REFRESH)\b/i;
const ROW_LOCK =
  /\bFOR\s+(?:(?:NO\s+KEY\s+)?UPDATE|(?:KEY\s+)?SHARE)\b(?:\s+OF\s+(?:"[^"]*"|\w+)(?:\s*,\s*(?:"[^"]*"|\w+))*)?(?:\s+(?:NOWAIT|SKIP\s+LOCKED))?/gi;
const QUOTED_NAME = /"[^"]*"/g;

/** Drops the comments, and maps the strings and what lies between them. Its time is linear. */
export function rewrite(
  sql: string,
  mapString: (literal: string) => string,
  mapCode = (code: string): string => code,
): string {
  const opening = new RegExp(OPENING);
  let [text, from] = ['', 0];
  for (let match; (match = opening.exec(sql));) {
    const [mark] = match;
    opening.lastIndex = endOf(sql, mark, opening.lastIndex);
    if (mark === '"') continue;
    const isComment = mark === '--' || mark === '/*';
    text += mapCode(sql.slice(from, match.index));
    text += isComment ? ' ' : mapString(sql.slice(match.index, opening.lastIndex));
    from = opening.lastIndex;
  }
  return text + mapCode(sql.slice(from));
}

/** Where the comment, string or name ends that `mark` has opened. */
function endOf(sql: string, mark: string, from: number): number {
  if (mark === '"' || mark === '--' || mark[0] === '$') {
    const closing = mark === '--' ? '\n' : mark;
    const at = sql.indexOf(closing, from);
    return at < 0 ? sql.length : at + closing.length;
  }
  const marks = mark === '/*' ? /\/\*|\*\//g : mark === "'" ? /''?/g : /\\[^]|''?/g;
  marks.lastIndex = from;
  for (let depth = 1, match; (match = marks.exec(sql));) {
    if (match[0] === '/*') depth++;
    else if ((match[0] === '*/' || match[0] === "'") && --depth === 0) return marks.lastIndex;
  }
  return sql.length;
}

/** Text in quotes is data, unless it could be the name of a setting. */
export function keepNames(literal: string): string {
  return /^'[\w.]{0,127}'$/.test(literal) ? literal : '?';
}

export function scan(sql: string): SqlText {
  const code = rewrite(sql, keepNames);
  const bare = code.replace(/"[^"]*"|'[^']*'/g, 'name');
  const commands = bare.split(';').filter((command) => /\S/.test(command));
  const hasSelect = /\b(?:SELECT|TABLE)\b/i.test(bare);
  const isOne = (start: RegExp): boolean => commands.length === 1 && start.test(bare);
  return {
    kind: kindOf(bare, commands),
    code,
    ...namesIn(code.replace(/("[^"]*")|'[^']*'/g, '$1')),
    isOneQuery: isOne(QUERY),
    hasSelect,
    runsCode: /(?:^|;)\s*(?:DO|EXECUTE)\b/i.test(bare),
    isInsertOfValues: isOne(/^\s*INSERT\b/i) && !hasSelect && !/\bDO\s+UPDATE\b/i.test(bare),
  };
}

export function namesIn(code: string): Pick<SqlText, 'names' | 'calls'> {
  const [names, calls] = [new Map<string, boolean>(), new Set<string>()];
  for (const [, before, quoted, word, parenthesis] of code.matchAll(NAME)) {
    const name = quoted ?? word.toLowerCase();
    names.set(name, (names.get(name) ?? true) && !before && quoted === undefined);
    if (parenthesis && (!before || before[0] === '.')) calls.add(name);
  }
  return { names, calls: [...calls] };
}

/** In doubt, it is a write. */
function kindOf(bare: string, commands: string[]): SqlKind {
  if (CONTROL.test(bare)) return 'control';
  if (SAVEPOINT.test(bare)) return 'savepoint';
  if (SETTING.test(bare)) return 'setting';
  const unlocked = bare.replace(ROW_LOCK, '');
  const onlyQueries = commands.every((command) => QUERY.test(command) || CURSOR.test(command));
  if (!onlyQueries || WRITE.test(unlocked)) return 'write';
  return unlocked === bare ? 'read' : 'lock';
}

/** The same read without its `FOR UPDATE` and the like. */
export function withoutRowLocks(sql: string): string {
  const nameOrLock = new RegExp(`(${QUOTED_NAME.source})|${ROW_LOCK.source}`, 'gi');
  return rewrite(sql, String, (code) => code.replace(nameOrLock, '$1'));
}
