import type { Socket } from 'node:net';
import type { IsolationLevel } from '../../core/store.js';

// The parts of node-postgres in use here. It is an optional peer, so its types are not imported.

export interface PgClient {
  query(query: unknown, values?: unknown): Promise<unknown>;
  on(event: 'error', listener: (error: Error) => void): unknown;
  /** Absent on pg-native. */
  connection?: { stream: Socket; parsedStatements: Record<string, string> };
  unref?(): void;
  /** The server's process as it introduced itself. A pooler makes one up. */
  processID?: number;
}

export interface PgPool {
  options: { max: number; connectionTimeoutMillis?: number; password?: unknown };
  totalCount: number;
  idleCount: number;
  waitingCount: number;
  connect(): Promise<PgClient & { release(closeBecause?: Error): void }>;
  on(event: 'connect' | 'acquire' | 'error', listener: (client: PgClient) => void): unknown;
  listeners(event: 'acquire'): unknown[];
  emit(event: 'connect', client: PgClient): unknown;
  end(): Promise<void>;
}

export type PooledClient = [client: PgClient, release: (closeBecause?: Error) => void];

/** What a data layer tells the store about the app's database. */
export interface Database {
  /** The app's own, to the primary. It is read anew for each connection, so it may be replaced. */
  readonly pool: PgPool;
  connect(): Promise<PooledClient>;
  schema?: string;
  isolationLevel?: IsolationLevel;
}
