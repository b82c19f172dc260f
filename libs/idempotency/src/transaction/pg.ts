/** The parts of node-postgres in use here. It is an optional peer, so its types are not imported. */
export interface PgClient {
  query(query: unknown, values?: unknown): Promise<unknown>;
  on(event: 'error', listener: (error: Error) => void): unknown;
  removeListener(event: 'error', listener: (error: Error) => void): unknown;
  /** Absent on pg-native. */
  connection?: unknown;
  pipeline?: boolean;
  /** The server's process as it introduced itself. A pooler makes one up. */
  processID?: number;
}

export interface PgError {
  code?: string;
  severity?: string;
  constraint?: string;
}

/** Unwraps TypeORM's `QueryFailedError`. */
export function pgError(error: unknown): PgError {
  return (Object(error) as { driverError?: PgError }).driverError ?? (Object(error) as PgError);
}

/** Serialization failure, deadlock, lost connection, shutdown, idle timeout, discarded statement. */
const TRANSIENT_CODES = /^(40001|40P01|08...|57P0[123]|25P03|26000)$/;

export function isTransientPgError(error: unknown): boolean {
  const { code, severity } = pgError(error);
  return severity !== undefined && TRANSIENT_CODES.test(code ?? '');
}
