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

/** Postgres's own functions that reads often call, and that neither write nor lock. */
const HARMLESS = `abs age array_agg array_length bool_and bool_or ceil concat concat_ws
  current_setting date date_part date_trunc extract floor greatest jsonb?_agg jsonb?_array_elements
  jsonb?_build_object least length nullif rank replace round row_number row_to_json string_agg
  substring to_char to_jsonb? to_timestamp to_tsquery to_tsvector trim unnest`;
const HARMLESS_CALL = new RegExp(
  String.raw`(?<![\w.])(?:${HARMLESS.replace(/\s+/g, '|')})\s*\(`,
  'gi',
);

export function sqlKind(sql: string): SqlKind {
  if (PLAIN_WRITE.test(sql)) return 'write';
  const bare = sql.replace(QUOTED, (quoted) => (quoted.startsWith('"') ? 'name' : ' '));
  if (CONTROL.test(bare)) return 'control';
  if (SAVEPOINT.test(bare)) return 'savepoint';
  if (SETTING.test(bare)) return 'setting';
  if (!ONE_READ.test(bare) || MAY_HAVE_EFFECTS.test(bare.replace(HARMLESS_CALL, ',(')))
    return 'write';
  return ROW_LOCK.test(bare) ? 'lock' : 'read';
}
