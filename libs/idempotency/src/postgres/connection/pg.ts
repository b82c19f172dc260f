import type { IsolationLevel } from '../../core/store.js';

// The parts of node-postgres in use here. It is an optional peer, so its types are not imported.

export interface PgClient {
  query(query: unknown, values?: unknown): Promise<unknown>;
  on(event: 'error', listener: (error: Error) => void): unknown;
  removeListener(event: 'error', listener: (error: Error) => void): unknown;
  /** Absent on pg-native. */
  connection?: unknown;
  /** The server's process as it introduced itself. A pooler makes one up. */
  processID?: number;
}

export interface PgPool {
  options: { max: number; connectionTimeoutMillis?: number; password?: unknown };
  connect(): Promise<PgClient & { release(closeBecause?: Error): void }>;
  on(event: 'connect' | 'error', listener: (client: PgClient) => void): unknown;
  emit(event: 'connect', client: PgClient): unknown;
  end(): Promise<void>;
}

export type PooledClient = [client: PgClient, release: (closeBecause?: Error) => void];

/** What a data layer tells the store about the app's database. */
export interface Database {
  /** The app's own, to the primary. */
  pool: PgPool;
  connect(): Promise<PooledClient>;
  schema?: string;
  isolationLevel?: IsolationLevel;
}
