import type { SqlKind } from '../transaction/hooks.js';
import { type Ask, Catalog, type Vocabulary } from './catalog.js';
import { effectsOfStatement, hasEffects, type SqlEffects } from './sql-effects.js';
import { scan, type SqlText } from './sql-scanner.js';

/** A migration can replace a function or add a trigger while the app runs. */
const CATALOG_LIFETIME_MS = 10_000;
const MAX_ENTRIES = 5_000;
const MAX_CACHED_LENGTH = 10_000;

/** Tables by name, or any table. */
export type Tables = readonly string[] | 'any';

export function overlaps(some: Tables, others: Tables): boolean {
  if (some.length === 0 || others.length === 0) return false;
  return some === 'any' || others === 'any' || some.some((table) => others.includes(table));
}

/** What a statement may do, by its text and the catalog. */
export interface Analysis {
  text: SqlText;
  kind: SqlKind;
  isPlainRead: boolean;
  /** The tables whose rows can change what it does or gives. */
  reads: Tables;
  writes: Tables;
  /** Those of the functions that it reaches. Absent if neither they nor the statement have any. */
  effects?: SqlEffects[];
}

/** Tells what statements do, and remembers it. */
export class SqlAnalyzer {
  private catalog = new Catalog();
  private analyses = new Map<string, Analysis>();
  private expiresAt = 0;

  constructor(private readonly vocabulary: Vocabulary) {}

  known(sql: string): Analysis | undefined {
    const isFull = this.analyses.size + this.catalog.size > MAX_ENTRIES;
    if (isFull || performance.now() > this.expiresAt) {
      [this.catalog, this.analyses] = [new Catalog(), new Map<string, Analysis>()];
      this.expiresAt = performance.now() + CATALOG_LIFETIME_MS;
    }
    return sql.length <= MAX_CACHED_LENGTH ? this.analyses.get(sql) : undefined;
  }

  async analyze(sql: string, text: SqlText, ask: Ask): Promise<Analysis> {
    const { catalog, analyses } = this;
    // A query of ours would come too early for SET TRANSACTION, and savepoints touch no table.
    if (text.kind === 'savepoint' && !text.hasSelect) return inert(text);
    const names = [...text.names].flatMap(([name, isBare]) =>
      isBare && this.vocabulary.reserved.has(name) ? [] : name,
    );
    const named = await catalog.relationsOf(names, ask);
    const routines = await catalog.routinesOf(text.calls, ask);
    const own = effectsOfStatement(sql, text.code);
    const reached = await catalog.effectsOf(own.calls, ask);

    const relations = [...named.values()];
    const isVolatile = routines.some((routine) => routine.isVolatile);
    const kind = isVolatile && (text.kind === 'read' || text.kind === 'lock') ? 'call' : text.kind;
    const usesFunctions = routines.some((routine) => routine.usesTables) || text.runsCode;
    const isWrite = text.kind === 'write';
    const isOpaque =
      usesFunctions ||
      relations.some(
        ({ isIndirect, hasTriggers, cascades }) =>
          isIndirect || (isWrite && (hasTriggers || (cascades && !text.isInsertOfValues))),
      );
    const tables = [...named.keys()];
    const parents = isWrite ? relations.flatMap((relation) => relation.parents) : [];
    const effects = [own, ...reached].some(hasEffects) ? reached : undefined;
    const isDirect = !usesFunctions && !effects && !relations.some(({ isView }) => isView);
    const analysis: Analysis = {
      text,
      kind,
      isPlainRead: kind === 'read' && text.isOneQuery && isDirect,
      reads: isOpaque ? 'any' : text.isInsertOfValues ? parents : [...tables, ...parents],
      writes: isWrite || (kind === 'call' && usesFunctions) ? (isOpaque ? 'any' : tables) : [],
      effects,
    };
    if (sql.length <= MAX_CACHED_LENGTH) analyses.set(sql, analysis);
    return analysis;
  }

  /** By the text alone, so any function of the app's counts. */
  mayChangeSession(sql: string): boolean {
    const { code, calls } = scan(sql);
    const isHarmless = calls.every((name) => this.vocabulary.harmless.has(name));
    return !isHarmless || hasEffects(effectsOfStatement(sql, code));
  }
}

/** For a statement that touches no table. */
export function inert(text: SqlText, kind = text.kind): Analysis {
  return { text, kind, isPlainRead: false, reads: [], writes: [] };
}
