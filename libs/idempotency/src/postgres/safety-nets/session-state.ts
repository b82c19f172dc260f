import type { Setting } from '../../core/unit-of-work.js';
import type { Reply, Row, Statement } from '../connection/pipeline.js';
import type { Frame } from '../transaction/frame.js';
import type { AppStatement, SessionHooks } from '../transaction/hooks.js';
import type { LazyTransaction } from '../transaction/lazy-transaction.js';
import type { Analysis } from './sql-analyzer.js';
import { ANY_SETTING, effectsOfStatement, type Lifetime, type SqlEffects } from './sql-effects.js';

const MAY_CHOOSE_TENANT = /\.|^(?:search_path|role)$/;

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

/** Whether a setting differs from its first value in `$1`, or the session holds anything else. */
const HAS_STATE = `
  SELECT (EXISTS (SELECT FROM json_each_text($1) WHERE coalesce(current_setting(key, true), '') <> value)
    OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
    OR EXISTS (SELECT FROM pg_listening_channels())
    OR EXISTS (SELECT FROM pg_prepared_statements WHERE from_sql)
    OR EXISTS (SELECT FROM pg_cursors WHERE is_holdable)
    OR (pg_my_temp_schema() <> 0 AND EXISTS (SELECT FROM pg_class WHERE relnamespace = pg_my_temp_schema())))::text`;

interface InnerTransaction {
  lifetimes: Map<string, Lifetime>;
  /** Run last to first, so that each runs under the role that made its change. */
  undo: Map<string, () => Promise<unknown>>;
  setsConstraints: boolean;
}

/** What was read before a statement, to be compared afterwards. */
interface Before {
  settings: Map<string, string>;
  tables?: string[];
  hasUnnamed: boolean;
}

/**
 * An inner transaction is only a savepoint, so Postgres ends nothing with it. This ends what a real
 * transaction would have, and remembers the settings that the request's other transactions need.
 * It cannot see a setting that a trigger, a view or a function written in C makes.
 */
export class SessionState implements SessionHooks {
  mayHaveChanged = false;
  /** It has changed a setting whose first value is unknown, so Postgres cannot be asked. */
  private hasChangedBlindly = false;
  private readonly firstValues = new Map<string, string>();
  private readonly levels = new Map<Frame, InnerTransaction>();
  /** The settings that outlast inner transactions, in order. A computed name is undefined. */
  private readonly lasting: { name?: string; value: string; frame: Frame }[] = [];

  constructor(
    private readonly transaction: LazyTransaction,
    private readonly inherited: readonly Setting[],
  ) {}

  /** Throws to refuse the statement. */
  async around<T>(
    { sql, query, values, own }: AppStatement,
    { text, effects }: Analysis,
    top: Frame,
    send: () => Promise<T>,
  ): Promise<T> {
    const given = (values ?? (query as { values?: unknown }).values) as unknown[] | undefined;
    const all = [effectsOfStatement(sql, text.code, given), ...effects!];
    const before = await this.before(all, own ?? top);
    const result = await send();
    await this.after(before, own ?? top);
    return result;
  }

  async hasChanged(ask: (statement: Statement) => Promise<Reply[]>): Promise<boolean> {
    const replies = await ask([HAS_STATE, JSON.stringify(Object.fromEntries(this.firstValues))]);
    return (this.mayHaveChanged = this.hasChangedBlindly || replies.at(-1)!.rows[0][0] === 'true');
  }

  private async before(all: SqlEffects[], { level }: Frame): Promise<Before> {
    const tables = all.flatMap((effects) => effects.temporaryTables);
    const candidates = all.flatMap((effects) => effects.settings);
    const settings = candidates.flatMap((each) => this.widen(each));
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
    const lasting = candidates.filter(({ lifetime }) => lifetime !== 'local');
    const blind = [undefined, 'all', ANY_SETTING, ...this.inherited.map(([name]) => name)];
    this.hasChangedBlindly ||= lasting.some(({ name }) => blind.includes(name));
    this.mayHaveChanged ||=
      tables.includes('preserve') ||
      lasting.length > 0 ||
      all.some((effects) => effects.outlivesTransaction);

    if (all.some((effects) => effects.unlocks)) await this.query(HOLD_LOCKS_UNTIL_COMMIT);
    const values = await this.read(settings.flatMap(({ name }) => name ?? []));
    for (const [name, value] of values) {
      if (!this.firstValues.has(name) && !blind.includes(name)) this.firstValues.set(name, value);
    }
    return {
      settings: values,
      tables: dropsTables ? await this.column(TEMPORARY_TABLES) : undefined,
      hasUnnamed: settings.some(({ name }) => !name),
    };
  }

  private async after({ settings, tables, hasUnnamed }: Before, frame: Frame): Promise<void> {
    const { level } = frame;
    if (hasUnnamed) this.lasting.push({ value: '', frame });
    for (const [name, value] of await this.read([...settings.keys()])) {
      const earlier = settings.get(name)!;
      // A pooled connection may have had the same tenant already, which the next one need not have.
      if (value === earlier && !MAY_CHOOSE_TENANT.test(name)) continue;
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

  async end(level: Frame): Promise<void> {
    const { undo, setsConstraints } = this.inner(level);
    if (setsConstraints) {
      await this.query('SET CONSTRAINTS ALL IMMEDIATE');
      const deferred = await this.column(INITIALLY_DEFERRED);
      if (deferred.length) await this.query(`SET CONSTRAINTS ${deferred.join()} DEFERRED`);
    }
    for (const step of [...undo.values()].reverse()) await step();
    this.discard(level);
  }

  /** Call after the rollback, with which Postgres has put everything back. */
  discard(level: Frame): void {
    this.levels.delete(level);
  }

  /** The role is last, as it may not be allowed to make the others. */
  settings(caller?: Frame): Setting[] {
    const around = caller?.downTo() ?? [];
    const settings = new Map<string, string>();
    for (const { name, value, frame } of this.lasting) {
      if (!stillHolds(frame, around)) continue;
      if (!name) {
        throw new Error(
          'This request made a setting whose name is computed in SQL, so step(), ' +
            'outsideTransaction() and late work cannot repeat it. Give set_config() the name as a literal or a parameter.',
        );
      }
      settings.set(name, value);
    }
    const rank = (name: string): number => ['session_authorization', 'role'].indexOf(name);
    return [...settings].sort(([a], [b]) => rank(a) - rank(b));
  }

  /** Some settings change others. */
  private widen(setting: SqlEffects['settings'][number]): SqlEffects['settings'] {
    if (setting.name === ANY_SETTING) return [];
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
    if (!undo.has(subject)) undo.set(subject, () => this.query(sql, values));
  }

  /** A custom variable that was never set reads as '', which is also what Postgres leaves of it. */
  private async read(names: string[]): Promise<Map<string, string>> {
    if (names.length === 0) return new Map();
    const rows = await this.query(
      "SELECT name, coalesce(current_setting(name, true), '') FROM json_array_elements_text($1) name",
      [JSON.stringify(names)],
    );
    return new Map(rows as [string, string][]);
  }

  private async query(text: string, values: string[] = []): Promise<Row[]> {
    return (await this.transaction.send([[text, ...values]]))[0].rows;
  }

  private async column(sql: string): Promise<string[]> {
    return (await this.query(sql)).map((row) => row[0]!);
  }
}

/**
 * A step's settings end with it, since a retry skips the step. Those of the frames `around` the
 * caller outlast their rollback, after which interceptors and late work still need their tenant.
 */
function stillHolds(frame: Frame, around: Frame[]): boolean {
  const { parent, state, kind } = frame;
  if (!parent || around.includes(frame)) return true;
  const isKept = state === 'open' || (state === 'released' && kind !== 'step');
  return isKept && stillHolds(parent, around);
}
