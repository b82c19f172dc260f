import { AsyncResource } from 'node:async_hooks';
import { EventEmitter } from 'node:events';
import { ignore } from '../core/async.js';
import type { IsolationLevel } from '../core/store.js';
import type { PgPool, Query, Requests, Session } from '../postgres/session.js';
import { cursorOf, serveCursor } from './cursor.js';
import { parseCall, type QueryCall, settle } from './query-call.js';
import { TransactionCall } from './transaction-call.js';

// In any other form, such as among other statements, the transaction refuses these commands.
const LEVEL = /isolation\s+level\s+(serializable|repeatable\s+read|read\s+(?:un)?committed)/i;
const MODES = String.raw`(?:[\s,]+(?:${LEVEL.source}|read\s+(?:only|write)|(?:not\s+)?deferrable))*`;
const COMMAND = new RegExp(
  String.raw`^\s*(?:(?<verb>begin|start|set(?=\s+transaction)|commit|end|rollback|abort)(?:\s+(?:work|transaction))?${MODES}` +
    String.raw`|(?:(?<ending>release|rollback\s+to)\s+)?savepoint\s+(?<savepoint>\w+))[\s;]*$`,
  'i',
);

/**
 * What `pool.connect()` gives inside a request. It has no connection of its own: its statements go
 * to the request's transaction, and its transactions become savepoints.
 */
export class RequestClient extends EventEmitter {
  private readonly session: Session;
  private readonly send: Query;
  private readonly checkout = new AsyncResource('RequestClient');
  /** A `transaction()` call has checked it out, and not the app's own code. */
  private readonly isInCall = TransactionCall.current()?.state === 'new';
  /** Its latest statement, until that has ended. */
  private latest?: Promise<unknown>;
  /** A real client, for what it sends after the request's commit. */
  private real?: ReturnType<PgPool['connect']>;
  private isReleased = false;

  constructor(
    private readonly requests: Requests,
    { escapeLiteral, escapeIdentifier }: { escapeLiteral?: unknown; escapeIdentifier?: unknown },
    private readonly connect: PgPool['connect'],
  ) {
    super();
    this.session = requests.createSession();
    this.send = this.session.join((query, values) => this.sendOnPool(query, values));
    Object.assign(this, { escapeLiteral, escapeIdentifier });
  }

  query(...args: unknown[]): Promise<unknown> {
    const cursor = cursorOf(args[0]);
    if (cursor) {
      serveCursor(cursor, (query, values) => this.query(query, values));
      return args[0] as never;
    }
    const call = parseCall(this.requests, args);
    // A callback that has lost its async context still belongs where the client was checked out.
    const run = (): Promise<unknown> =>
      this.requests.current ? this.run(call) : this.checkout.runInAsyncScope(() => this.run(call));
    // As in pg, statements keep their order. In a transaction() call, the nested ones take turns.
    const result = this.latest?.then(run, run) ?? run();
    if (!this.isInCall) {
      const forget = (): unknown => this.latest === result && (this.latest = undefined);
      (this.latest = result).then(forget, forget);
    }
    return settle(result, call.callback)!;
  }

  readonly release = (closeBecause?: Error): void => {
    if (this.isReleased) throw new Error('Release called on a client that is already released.');
    this.isReleased = true;
    const release = (): void => {
      // pg would close the connection, which rolls back.
      if (closeBecause) this.rollBack().catch(ignore);
      else void this.session.release();
      this.real?.then((client) => client.release(closeBecause), ignore);
      this.real = undefined;
    };
    if (this.latest) this.latest.then(release, release);
    else release();
  };

  private run(call: QueryCall): Promise<unknown> {
    const { query, values, text } = call;
    if (this.real || this.session.hasOutlivedRequest) return this.sendOnPool(query, values);
    const { verb, ending, savepoint } = COMMAND.exec(text)?.groups ?? {};
    if (verb) return this.control(verb.toUpperCase(), call);
    const nested = savepoint && this.isInCall && TransactionCall.current();
    if (nested && (ending ? nested.savepoint === savepoint : nested.state === 'new'))
      return this.nest(nested, savepoint, ending);
    return this.send(query, values);
  }

  /** Like Postgres, it ignores a second `BEGIN`, and an end with no beginning. */
  private async control(verb: string, { query, values, text }: QueryCall): Promise<unknown> {
    const { session } = this;
    if (verb === 'ROLLBACK' || verb === 'ABORT') return this.rollBack();
    if (verb === 'COMMIT' || verb === 'END') {
      let command = 'COMMIT';
      try {
        if (session.isInTransaction) await session.commit((kept) => kept || (command = 'ROLLBACK'));
      } catch (error) {
        await this.rollBack();
        throw error;
      }
      return resultOf(command);
    }
    const level = LEVEL.exec(text)?.[1].toUpperCase().replace(/\s+/, ' ') as IsolationLevel;
    if (verb === 'SET' || session.isInTransaction) session.assertIsolation(level);
    else {
      // Kysely's connection() checks its client out before the call.
      const call = TransactionCall.current();
      if (call?.state === 'new') call.state = 'open';
      if (!(await session.begin(level))) return this.sendOnPool(query, values);
    }
    if (/\bonly\b/i.test(text)) await this.send('SET TRANSACTION READ ONLY');
    return resultOf(verb);
  }

  /** As a raw savepoint, a nested call's rollback would not drop its `afterCommit()` callbacks. */
  private async nest(call: TransactionCall, name: string, ending?: string): Promise<unknown> {
    if (!ending) await this.session.begin();
    // Prisma also releases a savepoint that it has rolled back to.
    else if (call.state === 'open')
      await (/release/i.test(ending) ? this.session.commit() : this.session.rollback());
    [call.state, call.savepoint] = [ending ? 'ended' : 'open', name];
    return resultOf('SAVEPOINT');
  }

  /** Undoes its outermost transaction, even if a nested call asks. */
  private async rollBack(): Promise<unknown> {
    if (this.session.isInTransaction)
      await this.checkout.runInAsyncScope(() => this.session.rollback());
    return resultOf('ROLLBACK');
  }

  private async sendOnPool(query: unknown, values: unknown): Promise<unknown> {
    const isAlone = this.isReleased && !this.real;
    const client = await (isAlone ? this.connect() : (this.real ??= this.connect()));
    try {
      // The request was committed under its open transaction, and the rest of that gets a real one.
      if (this.session.leaveRequest()) client.query('BEGIN').catch(ignore);
      return await client.query(query, values);
    } finally {
      if (isAlone) client.release();
    }
  }
}

function resultOf(command: string): object {
  return { command, rowCount: null, oid: null, rows: [], fields: [] };
}
