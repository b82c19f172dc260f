import { hash } from 'node:crypto';
import type { RecordId } from '../core/store.js';

/** Part of the stored format: two releases side by side must take the same locks. */
function lockId(...parts: string[]): string {
  return hash('sha256', JSON.stringify(parts), 'buffer').readBigInt64BE().toString();
}

/** A collision only makes one key wait for another; the primary key decides what is a duplicate. */
export function keyLock({ clientId, key }: RecordId): string {
  return lockId('lock', clientId, key);
}

export const SCHEMA_LOCK = lockId('idempotency_keys', 'schema');
export const PRUNE_LOCK = lockId('idempotency_keys', 'prune');
