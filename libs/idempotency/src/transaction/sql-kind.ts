/** As much as keeping neighbours on one connection apart requires. In doubt, it is a write. */
export type SqlKind = 'read' | 'lock' | 'write' | 'control';

const QUOTED =
  /--[^\n]*|\/\*[\s\S]*?\*\/|\bE'(?:[^'\\]|\\[\s\S]|'')*'|'[^']*'|"[^"]*"|(\$\w*\$)[\s\S]*?\1/gi;
const PLAIN_WRITE = /^(?:INSERT|UPDATE|DELETE)\s[^;]*$/i;
const CONTROL =
  /(?:^|;)\s*(?:BEGIN|START\s+TRANSACTION|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(?:\s+\w+)?\s+TO\b))\b/i;
const ROW_LOCK = /\bFOR\s+(?:UPDATE|SHARE|NO\s+KEY|KEY)\b/i;
const MAY_WRITE =
  /;\s*\S|\bINTO\b|\b(?!(?:count|sum|min|max|avg|coalesce|lower|upper|now|any|in|exists)\()\w+\(/i;
const CHANGED_TABLE = /^\s*(?:UPDATE|DELETE\s+FROM)\s+(?:"?\w+"?\.)?"?(\w+)/i;

export function sqlKind(sql: string): SqlKind {
  if (PLAIN_WRITE.test(sql)) return 'write';
  const bare = sql.replace(QUOTED, (quoted) => (quoted.startsWith('"') ? 'name' : ' '));
  if (CONTROL.test(bare)) return 'control';
  if (!/^\s*SELECT\b/i.test(bare)) return 'write';
  if (ROW_LOCK.test(bare)) return 'lock';
  return MAY_WRITE.test(bare) ? 'write' : 'read';
}

/** Whether `write` updates or deletes from a table that one of the locking reads names. */
export function changesLockedTable(write: string, lockingReads: string[]): boolean {
  const table = CHANGED_TABLE.exec(write)?.[1];
  return !!table && lockingReads.some((read) => new RegExp(`\\b${table}\\b`, 'i').test(read));
}

export function maySetRole(sql: string): boolean {
  return /\bSET\s+(?:LOCAL\s+|SESSION\s+)?ROLE\b|\bset_config\b/i.test(sql);
}
