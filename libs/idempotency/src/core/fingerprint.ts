import { hash } from 'node:crypto';
import { types } from 'node:util';
import { IdempotencyException } from './exception.js';

const MAX_DEPTH = 100;

/**
 * Hashes a list of values. Part of the stored format: the text is JSON with sorted members, plus
 * tagged forms for what JSON would blur (bytes, `undefined`, `Infinity`, bigints, maps and sets).
 */
export function fingerprintOf(...values: unknown[]): Buffer {
  // By way of text, the bytes come from Node's pool, which is cheaper than a buffer of their own.
  return Buffer.from(hash('sha256', canonicalList(values, 0)), 'hex');
}

function canonical(value: unknown, depth: number): string {
  switch (typeof value) {
    case 'string':
      return JSON.stringify(value);
    case 'number':
    case 'boolean':
    case 'undefined':
      return String(value);
    case 'bigint':
      return `${value}n`;
    case 'object':
      return value === null ? 'null' : canonicalObject(value, depth + 1);
    default:
      throw unreadable(`a ${typeof value}`);
  }
}

function canonicalList(values: Iterable<unknown>, depth: number): string {
  let text = '';
  for (const value of values) text += (text && ',') + canonical(value, depth);
  return `[${text}]`;
}

function canonicalObject(value: object, depth: number): string {
  if (depth > MAX_DEPTH) {
    const reason = `The body is nested more than ${MAX_DEPTH} levels deep.`;
    throw new IdempotencyException('idempotency_body_too_deep', reason);
  }
  if (Array.isArray(value)) return canonicalList(value, depth);
  if (ArrayBuffer.isView(value) || types.isAnyArrayBuffer(value)) {
    const bytes = (ArrayBuffer.isView(value) ? value : Buffer.from(value)) as Uint8Array;
    return `bytes(${hash('sha256', bytes)})`;
  }
  const members = value as Record<string, unknown>;
  if (typeof members.toJSON === 'function') {
    return canonical((value as { toJSON(): unknown }).toJSON(), depth);
  }
  if (Symbol.iterator in value) return `each${canonicalList(value as Iterable<unknown>, depth)}`;
  // These keep their content where it cannot be listed, so any two would look alike.
  if (Symbol.asyncIterator in value || Symbol.toStringTag in value) {
    throw unreadable('a stream, a promise or another opaque object');
  }
  let text = '';
  for (const name of Object.keys(members).sort()) {
    if (members[name] === undefined) continue;
    text += `${text && ','}${JSON.stringify(name)}:${canonical(members[name], depth)}`;
  }
  return `{${text}}`;
}

export function unreadable(what: string): IdempotencyException {
  const reason = `The request holds ${what}, which cannot be compared with a retry.`;
  return new IdempotencyException('idempotency_body_unreadable', reason);
}
