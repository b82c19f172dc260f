import type { ExecutionContext, FactoryProvider, ModuleMetadata, Type } from '@nestjs/common';
import type { IdPart, Key } from './identity.js';
import type { Outcome } from './outcome.js';
import type { EncryptionOptions } from './sealing.js';
import type { IdempotencyStore, IsolationLevel } from './store.js';

export type FromContext<T> = (context: ExecutionContext) => T | Promise<T>;

type Maybe<T> = T | null | undefined;

export interface Failure {
  status: number;
  /** What was thrown, if anything was. */
  error?: unknown;
}

export interface LimitOptions {
  /** How long a key is remembered, from the commit. Default: 24 hours; 7 days for consumers. */
  ttlMs?: number;
  /** How long a duplicate waits for the first request before a 409. Default: 5 000. */
  waitMs?: number;
  /** The longest a request may hold its key and its connection. Default: 60 000. */
  timeoutMs?: number;
  /** Default: the data source's, else the database's. */
  isolationLevel?: IsolationLevel;
  /** A larger answer is rolled back. Default: 10 MiB. */
  maxResponseBytes?: number;
}

export interface SharedOptions extends LimitOptions {
  /** Whose key it is. A string is one scope for all callers. Default: `request.user.id` or `.sub`. */
  clientId?: string | FromContext<Maybe<IdPart> | readonly Maybe<IdPart>[]>;
  /** A header's name, or a function. Default: the `Idempotency-Key` header. */
  key?: string | FromContext<Key | null | undefined>;
  /** With `false`, a request without a key runs in a transaction, and nothing is stored. */
  required?: boolean;
  /** What a retry must match. It replaces the default: method, host, path, query, body, files. */
  fingerprint?: FromContext<unknown>;
  /** Headers that a retry must match. Default: a tenant's; in a shared scope, credentials too. */
  vary?: readonly string[];
  /** Asked about HTTP failures and error statuses: `false` rolls back and lets the key run again. */
  storeIf?: (failure: Failure) => boolean;
  /** Takes a message that can never succeed. If it throws, the message is delivered again. */
  onDeadLetter?: (error: unknown, context: ExecutionContext) => unknown;
  /** Dead-letters a message after this many failures. Default: only before the broker would drop it. */
  maxAttempts?: number;
}

export interface IdempotentOptions extends SharedOptions {
  /** A stable name for a scope that no client's id can reach. A message handler needs one. */
  consumer?: string;
}

/** TypeORM's `DataSource`, spelled out so that apps without TypeORM can compile these types. */
export interface DataSourceLike {
  readonly isInitialized: boolean;
  readonly options: { readonly type: string };
}

/** `pg.Pool`, spelled out for the same reason. */
export interface PoolLike {
  readonly totalCount: number;
}

export interface IdempotencyModuleOptions extends SharedOptions {
  /** A name given to `TypeOrmModule.forRoot()`, or the data source itself. */
  dataSource?: string | DataSourceLike;
  /** The app's `pg.Pool`, in place of `dataSource`. */
  pool?: PoolLike;
  /** The Prisma, Drizzle and Kysely clients that use `pool`. */
  clients?: readonly object[];
  /** Default: Postgres, through `dataSource` or `pool`. */
  store?: IdempotencyStore;
  /** How many keys may run at once on this instance; more get 503. Default: 1 000. */
  maxInFlight?: number;
  /** Seals what is stored. Default: answers are stored in the clear. */
  encryption?: EncryptionOptions | false;
  /** Your API's page on idempotency keys. Each refusal links to it. */
  docsUrl?: string;
  /** When expired keys are deleted: a cron expression, or `false`. Default: every 10 minutes. */
  prune?: string | false;
  /** How long a `@Resumable()` operation is idle before this instance resumes it. Default: 60 000. */
  resumeAfterMs?: number | false;
  /** Told of every execution, replay and refusal. It cannot affect the request. */
  onOutcome?: (outcome: Outcome) => unknown;
}

export interface IdempotencyOptionsFactory {
  createIdempotencyOptions(): IdempotencyModuleOptions | Promise<IdempotencyModuleOptions>;
}

/** Takes one of `useFactory`, `useClass` and `useExisting`. */
export interface IdempotencyModuleAsyncOptions
  extends
    Pick<ModuleMetadata, 'imports'>,
    Partial<Pick<FactoryProvider<IdempotencyModuleOptions>, 'useFactory' | 'inject'>> {
  useClass?: Type<IdempotencyOptionsFactory>;
  useExisting?: Type<IdempotencyOptionsFactory>;
}

export const MODULE_OPTIONS = Symbol('IdempotencyModuleOptions');
