import { hash } from 'node:crypto';
import { IdempotencyException } from './exception.js';
import type { RecordId } from './store.js';

export const KEY_HEADER = 'Idempotency-Key';
export const MAX_ID_LENGTH = 255;

export type IdPart = string | number | bigint;

/** Several parts make one key, as in `[aggregateId, sequenceNumber]`. */
export type Key = IdPart | readonly IdPart[];

/** Several parts make one client, as in `[tenant, userId]`. */
export type ClientId = IdPart | readonly IdPart[];

function isIdPart(value: unknown): value is IdPart {
  // A number past 2^53 has lost digits, so it may equal a different id.
  if (typeof value === 'number') return Number.isSafeInteger(value);
  return typeof value === 'bigint' || (typeof value === 'string' && value !== '');
}

/** A lone surrogate would be stored as U+FFFD and meet other ids; Postgres cannot store NUL. */
function isStorable(text: string): boolean {
  return text.length <= MAX_ID_LENGTH && text.isWellFormed() && !text.includes('\0');
}

/** Part of the stored format. `1` and `'1'` are one id, in a list as they are alone. */
function listText(parts: IdPart[]): string {
  return JSON.stringify(parts.map(String));
}

export function isScopeName(value: unknown): value is IdPart {
  return isIdPart(value) && isStorable(String(value));
}

export function noClient(why: string): IdempotencyException {
  return new IdempotencyException(
    'idempotency_client_missing',
    `No client identity: ${why}. Name the client yourself: IdempotencyModule.forRoot(` +
      '{ clientId: (context) => context.switchToHttp().getRequest().user.accountId }). ' +
      "With no accounts, clientId: 'public' lets anyone who knows a key replay its answer.",
  );
}

function scopeName(value: unknown): string {
  if (isScopeName(value)) return String(value);
  throw noClient(`expected an integer or text of 1 to ${MAX_ID_LENGTH} characters`);
}

/** With a part missing, all the clients that lack it would share their answers. */
function clientList(parts: unknown[]): string {
  if (parts.length === 0) throw noClient('the list is empty');
  const bad = parts.findIndex((part) => !isIdPart(part));
  if (bad >= 0) throw noClient(`part ${bad + 1} of the list is missing, or not an integer or text`);
  return listText(parts as IdPart[]);
}

/** Ids stand as they are, for psql's sake, except those that could pass for a consumer. */
export function clientScope(clientId: unknown): string {
  const name = scopeName(Array.isArray(clientId) ? clientList(clientId) : clientId);
  return /^(client|consumer):/.test(name) ? `client:${name}` : name;
}

export function consumerScope(name: unknown): string {
  return `consumer:${scopeName(name)}`;
}

export function isAbsent(key: unknown): boolean {
  return key === undefined || key === null;
}

export function invalidKey(reason: string): IdempotencyException {
  return new IdempotencyException('idempotency_key_invalid', `The idempotency key ${reason}.`);
}

export function keyText(key: unknown): string {
  if (isAbsent(key)) throw new IdempotencyException('idempotency_key_missing');
  const parts: unknown[] = Array.isArray(key) ? key : [key];
  if (key === '' || parts.length === 0) throw invalidKey('is empty');
  if (!parts.every(isIdPart)) throw invalidKey('must be text, a safe integer or a list of those');
  const text = Array.isArray(key) ? listText(parts) : String(parts[0]);
  if (text.length > MAX_ID_LENGTH) throw invalidKey(`is over ${MAX_ID_LENGTH} characters`);
  if (!isStorable(text)) throw invalidKey('holds NUL or a lone surrogate');
  return text;
}

/** Unambiguous, since neither part can hold NUL. */
export function idText({ clientId, key }: RecordId): string {
  return `${clientId}\0${key}`;
}

/** Part of the stored format: a retry on the next release must send the same key downstream. */
export function derivedKey(id: RecordId, name: string): string {
  return hash('sha256', JSON.stringify(['derive', id.clientId, id.key, name]));
}

/** Part of the stored format, for the same reason. */
export function stepKey(operationId: string, name: string): string {
  return hash('sha256', JSON.stringify(['step', operationId, name]));
}

/** The reverse of `clientScope` and `consumerScope`. */
export function ownerOf(scope: string): { clientId: string } | { consumer: string } {
  if (scope.startsWith('consumer:')) return { consumer: scope.slice('consumer:'.length) };
  return { clientId: scope.replace(/^client:/, '') };
}
