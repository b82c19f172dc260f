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
const CHANGED_TABLE =
  /\b(?:(INSERT)\s+INTO|UPDATE|DELETE\s+FROM|MERGE\s+INTO)\s+(?:ONLY\s+)?(?!SET\b)(?:"?\w+"?\.)?"?(\w+)/gi;
const SESSION_STATE =
  /(?:^|;)\s*SET\s+(?!LOCAL\b|TRANSACTION\b|CONSTRAINTS\b)\w|\bset_config\s*\([^;]*?,\s*false\s*\)|\bpg_(?:try_)?advisory_lock/i;

export function sqlKind(sql: string): SqlKind {
  if (PLAIN_WRITE.test(sql)) return 'write';
  const bare = sql.replace(QUOTED, (quoted) => (quoted.startsWith('"') ? 'name' : ' '));
  if (CONTROL.test(bare)) return 'control';
  if (!/^\s*SELECT\b/i.test(bare)) return 'write';
  if (ROW_LOCK.test(bare)) return 'lock';
  return MAY_WRITE.test(bare) ? 'write' : 'read';
}

/** The tables that a statement writes to, and those of them in which it may change existing rows. */
export function changedTables(sql: string): { written: string[]; overwritten: string[] } {
  const changes = [...sql.matchAll(CHANGED_TABLE)];
  const isUpsert = /\bDO\s+UPDATE\b/i.test(sql);
  return {
    written: changes.map(([, , table]) => table),
    overwritten: changes.filter(([, insert]) => !insert || isUpsert).map(([, , table]) => table),
  };
}

export function namesAny(sql: string, tables: string[]): boolean {
  return tables.length > 0 && new RegExp(`\\b(?:${tables.join('|')})\\b`, 'i').test(sql);
}

/** A setting or a lock that belongs to the connection, and so outlasts any transaction. */
export function changesSession(sql: string): boolean {
  return SESSION_STATE.test(sql);
}

export function maySetRole(sql: string): boolean {
  return /\bSET\s+(?:LOCAL\s+|SESSION\s+)?ROLE\b|\bset_config\b/i.test(sql);
}
