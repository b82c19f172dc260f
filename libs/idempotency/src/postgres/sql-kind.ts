import { MAY_HAVE_EFFECTS } from './sql-effects.js';

/**
 * As much as taking turns on one connection requires. In doubt, it is a write.
 * `savepoint` is whatever a savepoint of ours around it would defeat.
 */
export type SqlKind = 'read' | 'setting' | 'lock' | 'write' | 'savepoint' | 'control';

const QUOTED =
  /--[^\n]*|\/\*[\s\S]*?\*\/|\bE'(?:[^'\\]|\\[\s\S]|'')*'|'[^']*'|"[^"]*"|(\$\w*\$)[\s\S]*?\1/gi;
const PLAIN_WRITE = /^(?:INSERT|UPDATE|DELETE)\s[^;]*$/i;
const CONTROL =
  /(?:^|;)\s*(?:BEGIN|START\s+TRANSACTION|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(?:\s+\w+)?\s+TO\b))\b/i;
const SAVEPOINT = /(?:^|;)\s*(?:SAVEPOINT|RELEASE|ROLLBACK|SET\s+TRANSACTION)\b/i;
const SETTING = /^\s*(?:(?:RE)?SET\s|SELECT\s+set_config\b)[^;]*;?\s*$/i;
const ROW_LOCK = /\bFOR\s+(?:UPDATE|SHARE|NO\s+KEY|KEY)\b/i;
const ONE_READ = /^[\s(]*(?:SELECT|SHOW)\b(?![^]*\bINTO\b)[^;]*;?\s*$/i;

export function sqlKind(sql: string): SqlKind {
  if (PLAIN_WRITE.test(sql)) return 'write';
  const bare = sql.replace(QUOTED, (quoted) => (quoted.startsWith('"') ? 'name' : ' '));
  if (CONTROL.test(bare)) return 'control';
  if (SAVEPOINT.test(bare)) return 'savepoint';
  if (SETTING.test(bare)) return 'setting';
  if (!ONE_READ.test(bare) || MAY_HAVE_EFFECTS.test(bare)) return 'write';
  return ROW_LOCK.test(bare) ? 'lock' : 'read';
}
