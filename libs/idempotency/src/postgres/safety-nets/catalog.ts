import type { Reply, Statement } from '../connection/pipeline.js';
import { effectsOfBody, type SqlEffects } from './sql-effects.js';

/** Sends statements of ours, and leaves no trace in the request's transaction. */
export type Ask = (statements: Statement[]) => Promise<Reply[]>;

/** What is true of any relation of one name, in whichever schema. */
export interface Relation {
  isView: boolean;
  /** Using it can reach other tables: it is a view, has policies, or has parts or is one. */
  isIndirect: boolean;
  /** A write runs a trigger or a rule. */
  hasTriggers: boolean;
  /** An update or a delete changes the rows that refer to it. */
  cascades: boolean;
  /** The tables that its foreign keys refer to. */
  parents: string[];
}

/** The same for functions. */
export interface Routine {
  isVolatile: boolean;
  /** It is the app's own, and may use any table. */
  usesTables: boolean;
  effects: SqlEffects[];
}

const WANTED = 'json_array_elements_text($1) AS wanted';

const RELATIONS = `
  SELECT wanted, json_build_object(
    'isView', bool_or(relkind = 'v'),
    'isIndirect', bool_or(relkind NOT IN ('r', 'm') OR relrowsecurity OR relhassubclass
      OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)),
    'hasTriggers', bool_or(relhasrules OR (tgisinternal IS FALSE)),
    'cascades', bool_or(confrelid = c.oid AND (confdeltype IN ('c', 'n', 'd')
      OR confupdtype IN ('c', 'n', 'd'))) IS TRUE,
    'parents', array_remove(array_agg(DISTINCT
      (SELECT relname FROM pg_class WHERE oid = confrelid AND conrelid = c.oid)), NULL))::text
  FROM ${WANTED} JOIN pg_class c ON relname = wanted::name
    LEFT JOIN pg_trigger ON tgrelid = c.oid LEFT JOIN pg_constraint k ON k.oid = tgconstraint
  WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
    AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
  GROUP BY wanted`;

const IS_BUILT_IN = "pronamespace = 'pg_catalog'::regnamespace";

// The few built-in functions that are stable and still act, such as txid_current(), are parallel-unsafe.
const IS_VOLATILE = `(provolatile = 'v' OR ${IS_BUILT_IN} AND proparallel = 'u')`;

const ROUTINES = `
  SELECT DISTINCT wanted, ${IS_VOLATILE}::text, (provolatile <> 'i')::text,
    CASE WHEN NOT ${IS_BUILT_IN} AND lanname NOT IN ('c', 'internal') THEN
      CASE prosrc WHEN '' THEN pg_get_functiondef(p.oid) ELSE prosrc END END
  FROM ${WANTED} JOIN pg_proc p ON proname = wanted::name JOIN pg_language l ON l.oid = prolang`;

const VOCABULARY: Statement[] = [
  ["SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'T')"],
  [
    `SELECT word FROM pg_get_keywords() UNION SELECT proname::text FROM pg_proc
    WHERE ${IS_BUILT_IN} AND NOT ${IS_VOLATILE}`,
  ],
];

/** The words of the server itself, which do not change while it runs. */
export interface Vocabulary {
  /** No table can be called so without quotes. */
  reserved: Set<string>;
  /** Before a parenthesis, these are syntax or a built-in function that only computes. */
  harmless: Set<string>;
}

export async function readVocabulary(ask: Ask): Promise<Vocabulary> {
  const [reserved, harmless] = (await ask(VOCABULARY)).map(
    ({ rows }) => new Set(rows.map(([word]) => word!)),
  );
  return { reserved, harmless };
}

/** What Postgres has said of the names in the app's statements. It asks once for each. */
export class Catalog {
  private readonly relations = new Map<string, Relation | undefined>();
  private readonly routines = new Map<string, Routine>();

  get size(): number {
    return this.relations.size + this.routines.size;
  }

  /** Those of the names that are tables or views. */
  async relationsOf(names: string[], ask: Ask): Promise<Map<string, Relation>> {
    const unseen = names.filter((name) => !this.relations.has(name));
    const [reply] = unseen.length > 0 ? await ask([[RELATIONS, JSON.stringify(unseen)]]) : [];
    for (const name of unseen) this.relations.set(name, undefined);
    for (const [name, json] of reply?.rows ?? [])
      this.relations.set(name!, JSON.parse(json!) as Relation);
    const known = names.filter((name) => this.relations.get(name));
    return new Map(known.map((name) => [name, this.relations.get(name)!]));
  }

  async routinesOf(names: string[], ask: Ask): Promise<Routine[]> {
    const unseen = names.filter((name) => !this.routines.has(name));
    const [reply] = unseen.length > 0 ? await ask([[ROUTINES, JSON.stringify(unseen)]]) : [];
    for (const name of unseen) {
      const overloads = reply.rows.filter((row) => row[0] === name);
      this.routines.set(name, {
        isVolatile: overloads.some((row) => row[1] === 'true'),
        usesTables: overloads.some((row) => row[2] === 'true' && row[3] !== null),
        effects: overloads.flatMap(([, , , body]) => (body ? effectsOfBody(body) : [])),
      });
    }
    return names.map((name) => this.routines.get(name)!);
  }

  /** The effects of every function that the calls can reach. */
  async effectsOf(calls: string[], ask: Ask): Promise<SqlEffects[]> {
    const reached = new Set<SqlEffects>();
    const follow = async (names: string[]): Promise<void> => {
      for (const { effects } of await this.routinesOf(names, ask))
        for (const each of effects) reached.add(each);
    };
    await follow(calls);
    for (const each of reached) await follow(each.calls);
    return [...reached];
  }
}
