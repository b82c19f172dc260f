import { hash, randomBytes } from 'node:crypto';
import type { RecordId } from '../../core/store.js';

/** Part of the stored format: two releases side by side must take the same locks. */
function lockId(...parts: string[]): string {
  const firstBytes = hash('sha256', JSON.stringify(parts)).slice(0, 16);
  return BigInt.asIntN(64, BigInt(`0x${firstBytes}`)).toString();
}

/** A collision only makes one key wait for another; the primary key decides what is a duplicate. */
export function lockIdOf({ clientId, key }: RecordId): string {
  return lockId('lock', clientId, key);
}

export const SCHEMA_LOCK = lockId('idempotency_keys', 'schema');
export const PRUNE_LOCK = lockId('idempotency_keys', 'prune');

/** Held by one lock session for as long as it lives, so that a transaction can see that it does. */
export function newToken(): string {
  return randomBytes(8).readBigInt64BE().toString();
}
