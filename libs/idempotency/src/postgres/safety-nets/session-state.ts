import type { Frame } from '../transaction/frame.js';
import {
  effectsOfBody,
  effectsOfStatement,
  type Lifetime,
  MAY_HAVE_EFFECTS,
  type SqlEffects,
} from './sql-effects.js';

/** Runs a statement of ours on the request's connection, and gives its rows as text. */
interface TextSession {
  query(text: string, values?: string[]): Promise<(string | null)[][]>;
}

/** A migration can replace a function while the app runs. */
const CATALOG_LIFETIME_MS = 10_000;

const FUNCTION_BODIES = `
  SELECT DISTINCT proname, CASE prosrc WHEN '' THEN pg_get_functiondef(p.oid) ELSE prosrc END
  FROM pg_proc p JOIN pg_language l ON l.oid = prolang
  WHERE proname = ANY (ARRAY(SELECT json_array_elements_text($1))::name[])
    AND lanname NOT IN ('c', 'internal') AND pronamespace <> 'pg_catalog'::regnamespace`;

const TEMPORARY_TABLES = `
  SELECT format('pg_temp.%I', relname) FROM pg_class
  WHERE relnamespace = pg_my_temp_schema() AND relkind IN ('r', 'p')`;

const INITIALLY_DEFERRED = `
  SELECT DISTINCT format('%s.%I', connamespace::regnamespace, conname) FROM pg_constraint
  WHERE condeferred AND has_schema_privilege(connamespace, 'USAGE')
    AND NOT pg_is_other_temp_schema(connamespace)`;

/** A backend is granted at once a lock that it holds. `objsubid` tells one bigint from two ints. */
const HOLD_LOCKS_UNTIL_COMMIT = `
  SELECT CASE
    WHEN objsubid = 1 AND sole THEN pg_advisory_xact_lock(id)
    WHEN objsubid = 1 THEN pg_advisory_xact_lock_shared(id)
    WHEN sole THEN pg_advisory_xact_lock(classid::int, objid::int)
    ELSE pg_advisory_xact_lock_shared(classid::int, objid::int) END
  FROM pg_locks,
    LATERAL (SELECT classid::bigint << 32 | objid::bigint AS id, mode = 'ExclusiveLock' AS sole) l
  WHERE locktype = 'advisory' AND pid = pg_backend_pid()`;

/** What the app's own database functions may do, by name, in whichever schema. */
export class FunctionCatalog {
  private functions = new Map<string, SqlEffects[]>();
  private expiresAt = 0;

  /** The effects of a statement, and of every function that it can reach. */
  async follow(statement: SqlEffects, session: TextSession): Promise<SqlEffects[]> {
    if (Date.now() > this.expiresAt) {
      this.functions = new Map();
      this.expiresAt = Date.now() + CATALOG_LIFETIME_MS;
    }
    const { functions } = this;
    const reached = new Set([statement]);
    for (const { calls } of reached) {
      const unseen = [...new Set(calls)].filter((name) => !functions.has(name));
      const rows = unseen.length
        ? await session.query(FUNCTION_BODIES, [JSON.stringify(unseen)])
        : [];
      for (const name of unseen) {
        const bodies = rows.filter((row) => row[0] === name);
        functions.set(
          name,
          bodies.map((row) => effectsOfBody(row[1]!)),
        );
      }
      for (const name of calls) functions.get(name)!.forEach((effects) => reached.add(effects));
    }
    return [...reached];
  }
}

interface InnerTransaction {
  lifetimes: Map<string, Lifetime>;
  /** Run last to first, so that each runs under the role that made its change. */
  undo: Map<string, () => Promise<unknown>>;
  setsConstraints: boolean;
}

/**
 * An inner transaction is only a savepoint, so Postgres ends nothing with it. This ends what a real
 * transaction would have, and remembers the settings that the request's other transactions need.
 */
export class SessionState {
  /** The connection holds something that the next request must not inherit. */
  changedSession = false;
  private readonly levels = new Map<Frame, InnerTransaction>();
  /** The settings that outlast inner transactions, in order. A computed name is undefined. */
  private readonly lasting: { name?: string; value: string; frame: Frame }[] = [];
  /** What `before()` found. */
  private pending!: { settings: Map<string, string>; tables?: string[]; hasUnnamed: boolean };

  constructor(
    private readonly session: TextSession,
    private readonly catalog = new FunctionCatalog(),
  ) {}

  /** If not, the statement needs neither `before()` nor `after()`. */
  static mayConcern(sql: string): boolean {
    return MAY_HAVE_EFFECTS.test(sql);
  }

  /** Throws to refuse the statement. */
  async before(sql: string, values: readonly unknown[] | undefined, frame: Frame): Promise<void> {
    const { level } = frame;
    const all = await this.catalog.follow(effectsOfStatement(sql, values), this.session);
    const tables = all.flatMap((effects) => effects.temporaryTables);
    const settings = all.flatMap((effects) => effects.settings).flatMap((each) => this.widen(each));
    const dropsTables = level !== undefined && tables.includes('drop');
    if (tables.includes('delete') || (dropsTables && tables.includes('preserve'))) {
      throw new Error(
        'Under @Idempotent() an inner transaction is a savepoint, which cannot honour ON COMMIT ' +
          'DELETE ROWS, or ON COMMIT DROP beside a temporary table that stays. Create every ' +
          'temporary table of this statement with ON COMMIT DROP.',
      );
    }
    if (level) {
      for (const setting of settings) this.admit(setting, this.inner(level));
      if (all.some((effects) => effects.setsConstraints)) this.inner(level).setsConstraints = true;
    }
    this.changedSession ||=
      tables.includes('preserve') ||
      settings.some(({ lifetime }) => lifetime !== 'local') ||
      all.some((effects) => effects.outlivesTransaction);

    if (all.some((effects) => effects.unlocks)) await this.session.query(HOLD_LOCKS_UNTIL_COMMIT);
    this.pending = {
      settings: await this.read(settings.flatMap(({ name }) => name ?? [])),
      tables: dropsTables ? await this.column(TEMPORARY_TABLES) : undefined,
      hasUnnamed: settings.some(({ name }) => !name),
    };
  }

  /** Follows `before()` once the statement has succeeded. */
  async after(frame: Frame): Promise<void> {
    const { level } = frame;
    const { settings, tables, hasUnnamed } = this.pending;
    if (hasUnnamed) this.lasting.push({ value: '', frame });
    for (const [name, value] of await this.read([...settings.keys()])) {
      const earlier = settings.get(name)!;
      if (value === earlier) continue;
      if (!level || this.inner(level).lifetimes.get(name) === 'session') {
        this.lasting.push({ name, value, frame });
      } else {
        this.atEnd(level, name, 'SELECT set_config($1, $2, true)', [name, earlier]);
      }
    }
    if (!level || !tables) return;
    for (const table of await this.column(TEMPORARY_TABLES)) {
      if (!tables.includes(table))
        this.atEnd(level, table, `DROP TABLE IF EXISTS ${table} CASCADE`);
    }
  }

  has(level: Frame): boolean {
    return this.levels.has(level);
  }

  /** Call just before the release. Like `COMMIT`, it throws if a deferred constraint is violated. */
  async end(level: Frame): Promise<void> {
    const { undo, setsConstraints } = this.inner(level);
    if (setsConstraints) {
      await this.session.query('SET CONSTRAINTS ALL IMMEDIATE');
      const deferred = await this.column(INITIALLY_DEFERRED);
      if (deferred.length) await this.session.query(`SET CONSTRAINTS ${deferred.join()} DEFERRED`);
    }
    for (const step of [...undo.values()].reverse()) await step();
    this.discard(level);
  }

  /** Call after the rollback, with which Postgres has put everything back. */
  discard(level: Frame): void {
    this.levels.delete(level);
  }

  /** For `set_config(name, value, true)`. The role is last, as it may not be allowed the others. */
  carried(): [name: string, value: string][] {
    const settings = new Map<string, string>();
    for (const { name, value, frame } of this.lasting) {
      if (!stillHolds(frame)) continue;
      if (!name) {
        throw new Error(
          'This request made a setting whose name is computed in SQL, so step() and ' +
            'outsideTransaction() cannot repeat it. Give set_config() the name as a literal or a parameter.',
        );
      }
      settings.set(name, value);
    }
    const rank = (name: string): number => ['session_authorization', 'role'].indexOf(name);
    return [...settings].sort(([a], [b]) => rank(a) - rank(b));
  }

  /** Some settings change others. */
  private widen(setting: SqlEffects['settings'][number]): SqlEffects['settings'] {
    const others = setting.name === 'all' ? this.lasting.flatMap(({ name }) => name ?? []) : [];
    if (setting.name === 'session_authorization') others.push('role');
    return [...others.map((name) => ({ ...setting, name })), setting];
  }

  private admit({ name, lifetime }: SqlEffects['settings'][number], inner: InnerTransaction): void {
    if (!name && lifetime === 'session') return;
    if (!name || lifetime === 'unknown' || (inner.lifetimes.get(name) ?? lifetime) !== lifetime) {
      throw new Error(
        `Under @Idempotent() an inner transaction is a savepoint, and cannot tell how to end ${name ? `the setting ${name}` : 'a setting whose name is computed'}. ` +
          'Give set_config() its name and is_local as literals or parameters, and do not make one ' +
          'setting both for the session and for the transaction.',
      );
    }
    inner.lifetimes.set(name, lifetime);
  }

  private inner(level: Frame): InnerTransaction {
    let inner = this.levels.get(level);
    inner ??= { lifetimes: new Map(), undo: new Map(), setsConstraints: false };
    this.levels.set(level, inner);
    return inner;
  }

  private atEnd(level: Frame, subject: string, sql: string, values?: string[]): void {
    const { undo } = this.inner(level);
    if (!undo.has(subject)) undo.set(subject, () => this.session.query(sql, values));
  }

  /** A custom variable that was never set reads as '', which is also what Postgres leaves of it. */
  private async read(names: string[]): Promise<Map<string, string>> {
    if (names.length === 0) return new Map();
    const rows = await this.session.query(
      "SELECT name, coalesce(current_setting(name, true), '') FROM json_array_elements_text($1) name",
      [JSON.stringify(names)],
    );
    return new Map(rows as [string, string][]);
  }

  private async column(sql: string): Promise<string[]> {
    return (await this.session.query(sql)).map((row) => row[0]!);
  }
}

/**
 * A step's settings end with it, since a retry skips the step. Those of the root outlast its
 * rollback, after which interceptors may still write for their tenant.
 */
function stillHolds({ parent, state, kind }: Frame): boolean {
  if (!parent) return true;
  return (state === 'open' || (state === 'released' && kind !== 'step')) && stillHolds(parent);
}
