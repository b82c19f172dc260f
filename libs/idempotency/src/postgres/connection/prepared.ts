import { hash } from 'node:crypto';
import { sqlState, STATEMENT_IS_GONE } from '../errors.js';
import type { PgClient } from './pg.js';

const names = new Map<string, string>();
const preparedOn = new WeakMap<PgClient, Set<string> | undefined>();

/**
 * Marks a statement that every request sends, so that Postgres plans it once for a connection.
 * Beware of one that scans a table: a plan that was made while that was tiny reads all of it.
 */
export function prepared(text: string): string {
  if (!names.has(text)) names.set(text, `idempotency_${hash('sha1', text).slice(0, 12)}`);
  return text;
}

/** Not for a connection through a pooler, whose server can change between transactions. */
export function allowPreparing(client: PgClient): void {
  if (!preparedOn.has(client)) preparedOn.set(client, new Set());
}

/** The names that the connection has prepared, if it may prepare any. */
export function preparedNames(client: PgClient): Set<string> | undefined {
  return preparedOn.get(client);
}

/** What followed a failed statement was not parsed. An app that has dropped our names will again. */
export function forgetPrepared(client: PgClient, error: unknown): void {
  if (sqlState(error) === STATEMENT_IS_GONE) preparedOn.set(client, undefined);
  else preparedOn.get(client)?.clear();
}

export function nameOf(text: string): string | undefined {
  return names.get(text);
}
