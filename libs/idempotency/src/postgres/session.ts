import { enterScope } from '../core/scope.js';
import type { IsolationLevel } from '../core/store.js';
import type { StoreContext } from './store-context.js';
import { inFailedTransaction, rolledBack } from './transaction/commit-state.js';
import { inContext } from './transaction/late-work.js';
import { runOutside } from './transaction/outside.js';
import { TransactionContext } from './transaction/transaction-context.js';

// All that a data layer knows of this folder.

export type { Database, PgClient, PgPool, PooledClient } from './connection/pg.js';

/** pg's `client.query()`, in the form that returns a promise. */
export type Query = (query: unknown, values?: unknown) => Promise<unknown>;

/** The context of a call that will begin a transaction, and then has that as its frame. */
class TransactionScope extends TransactionContext {
  /** The latest transaction that was begun by hand inside it, which may outlast its own. */
  handMade?: TransactionContext;
  private hasBegun = false;

  constructor(
    { transaction, frame }: TransactionContext,
    readonly kind: 'save' | 'callback',
    /** Until this is known, it is the first session that begins a transaction in the scope. */
    public session?: object,
  ) {
    super(transaction, frame);
  }

  /** Returns whether the transaction that `session` is beginning is this scope's. */
  adopt(session: object): boolean {
    if (this.hasBegun || (this.session ??= session) !== session) return false;
    return (this.hasBegun = true);
  }
}

/** The requests of one store, as the calling code's async context sees them. */
export class Requests {
  constructor(
    private readonly store: StoreContext,
    /** Whether a statement may leave a setting or a lock on a connection of the pool. */
    readonly mayChangeSession: (sql: string) => boolean,
  ) {}

  /** The same object for all the code of one request's transaction, and nothing for other code. */
  get current(): object | undefined {
    return TransactionContext.current(this.store)?.transaction;
  }

  createSession(): Session {
    return new Session(this.store);
  }

  /**
   * Runs a call that begins and ends a transaction, on `session` if that is known. Such calls take
   * turns. In a `callback`, the statements of other sessions share the transaction's fate.
   */
  scope<T>(kind: 'save' | 'callback', work: () => T, session?: Session): T {
    const context = TransactionContext.current(this.store);
    return context ? enterScope(new TransactionScope(context, kind, session), work) : work();
  }

  outside<T>(work: () => T | Promise<T>): Promise<T> {
    return runOutside(this.store, work);
  }

  /** Tells the fate of what the calling code writes. Outside a request, that is committed at once. */
  onEnd(listener: (committed: boolean) => void): void {
    const context = TransactionContext.current(this.store);
    if (context) context.onEnd(listener);
    else listener(true);
  }

  /** Fails the request even if the error is caught, and returns the error. */
  markRollbackOnly(cause: Error): Error {
    return (
      TransactionContext.current(this.store)?.transaction.state.markRollbackOnly(cause) ?? cause
    );
  }
}

/**
 * What a data layer takes for one connection. Inside a request its statements go to the request's
 * transaction, and its own transactions become savepoints.
 */
export class Session {
  /** Its inner transactions, outermost first. */
  private readonly begun: TransactionContext[] = [];

  constructor(private readonly store: StoreContext) {}

  /** Whether its next statement goes to a request. */
  get isInRequest(): boolean {
    return this.isInTransaction || !!TransactionContext.current(this.store);
  }

  get isInTransaction(): boolean {
    return this.begun.length > 0;
  }

  /** The request was committed under this session's open transaction. */
  get hasOutlivedRequest(): boolean {
    return this.begun[0]?.frame.state === 'released';
  }

  /** Forgets its open transactions and counts them, so that the caller can begin as many real ones. */
  leaveRequest(): number {
    return this.begun.splice(0).length;
  }

  /**
   * Inside a request, gives the function that sends statements there, even from a callback that has
   * lost the async context. A statement that comes after the request's commit goes to `onPool`.
   */
  join(onPool: Query): Query {
    const joined = this.context()!;
    return (query, values) => this.query(joined, query, values, onPool);
  }

  /** Resolves to false outside a request, where the caller must begin a real transaction. */
  async begin(isolationLevel?: IsolationLevel): Promise<boolean> {
    const [context, own] = [this.context(), this.own()];
    if (!context) return false;
    const current = TransactionContext.current(this.store);
    const around = current instanceof TransactionScope ? current : undefined;
    const scope = around?.adopt(this) ? around : undefined;
    this.assertNotUndone(own);
    if (own?.transaction.state.isAborted(own.frame)) throw inFailedTransaction();
    const opened = await inContext(context, (base) => {
      base.transaction.assertIsolation(isolationLevel);
      return base.open(scope?.kind ?? 'manual', this);
    });
    if (opened) this.begun.push(scope ? Object.assign(scope, opened) : opened);
    if (!scope && around?.session === this) around.handMade = opened;
    return !!opened;
  }

  /** Throws if the request's isolation level is weaker than this. */
  assertIsolation(level: IsolationLevel | undefined): void {
    this.context()?.transaction.assertIsolation(level);
  }

  /** Ends the innermost transaction. `onEnd` hears whether its writes were committed in the end. */
  async commit(onEnd?: (committed: boolean) => void): Promise<void> {
    const own = this.own()!;
    this.assertNotUndone(own);
    await own.transaction.release(own.frame);
    this.forget(own);
    if (own.frame.state === 'undone') onEnd?.(false);
    else if (onEnd) own.onEnd(onEnd);
  }

  /** Undoes the innermost transaction after `before`. Resolves to false if the caller had begun none. */
  async rollback(before?: () => Promise<void>): Promise<boolean> {
    const own = this.own()!;
    // TypeORM also rolls back when a start has failed, which must not end the transaction around it.
    const current = TransactionContext.current(this.store);
    const isInScope = current instanceof TransactionScope && current.session === this;
    if (isInScope && !this.begun.includes(current) && current.handMade !== own) return false;
    try {
      if (own.frame.state === 'released') {
        throw new Error('The inner transaction cannot be rolled back: the answer was sent.');
      }
      if (before) await before();
    } finally {
      this.forget(own);
      await own.transaction.undo(own.frame);
    }
    return true;
  }

  /** Returns a promise only if there is a forgotten transaction to undo. */
  release(): Promise<void> | undefined {
    const forgotten = this.begun.at(0);
    if (forgotten?.frame.state !== 'open') return undefined;
    const { transaction, frame } = forgotten;
    transaction.state.markRollbackOnly(
      new Error('A query runner or client was released in mid-transaction.'),
    );
    return transaction.undo(frame);
  }

  private async query(
    joined: TransactionContext,
    query: unknown,
    values: unknown,
    onPool: Query,
  ): Promise<unknown> {
    const own = this.own();
    this.assertNotUndone(own);
    const sql = (query as { text?: string }).text ?? (query as string);
    const result = await inContext(this.context() ?? joined, ({ transaction, frame }) =>
      transaction.run(frame, {
        query,
        values,
        sql,
        sender: this,
        own: own?.transaction === transaction ? own.frame : undefined,
        kind: 'write',
        isPlainRead: false,
      }),
    );
    return result ?? onPool(query, values);
  }

  /** The innermost transaction of this session that the calling code can mean. */
  private own(): TransactionContext | undefined {
    if (this.begun.length < 2) return this.begun.at(0);
    // Parallel transaction() calls on one manager share the session, and only the scope parts them.
    const depth = TransactionContext.current(this.store)?.frame.depth ?? Infinity;
    const isMeant = (own: TransactionContext): boolean =>
      !(own instanceof TransactionScope) || own.frame.depth <= depth;
    return this.begun.findLast(isMeant) ?? this.begun[0];
  }

  /** Where this session's next statement belongs. */
  private context(): TransactionContext | undefined {
    const [current, own] = [TransactionContext.current(this.store), this.own()];
    if (!own || own.transaction !== current?.transaction) return own ?? current;
    return current.frame.depth > own.frame.depth ? current : own;
  }

  /** Only late work may go on in a transaction that has been undone. Other code would lose writes. */
  private assertNotUndone(own: TransactionContext | undefined): void {
    if (own?.frame.state !== 'undone') return;
    const isLate = own.isLate && (TransactionContext.current(this.store)?.isLate ?? true);
    if (!isLate) throw rolledBack('The inner transaction');
  }

  private forget(own: TransactionContext): void {
    if (this.begun.includes(own)) this.begun.splice(this.begun.indexOf(own), 1);
  }
}
