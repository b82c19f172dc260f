import { hash } from 'node:crypto';
import { types } from 'node:util';
import { IdempotencyException } from './exception.js';
import { HashWriter } from './hash-writer.js';

const MAX_DEPTH = 100;

/** An object's member names as they are listed, and sorted. */
interface Shape {
  names: string[];
  sorted: string[];
}

/**
 * Hashes a list of values. Part of the stored format: the text is JSON with sorted members, plus
 * tagged forms for what JSON would blur (bytes, `undefined`, `Infinity`, bigints, maps and sets).
 */
export function fingerprintOf(...values: unknown[]): Buffer {
  return new CanonicalHash().of(values);
}

class CanonicalHash {
  private readonly writer = new HashWriter();
  /** The latest at each depth. The rows of a list are alike, and sorting is most of their cost. */
  private readonly shapes: Shape[] = [];

  of(values: unknown[]): Buffer {
    this.list(values, 0);
    return this.writer.digest();
  }

  private value(value: unknown, depth: number): void {
    if (typeof value === 'string') this.writer.string(value);
    else if (typeof value === 'object' && value !== null) this.object(value, depth + 1);
    else this.writer.literal(literalOf(value));
  }

  private list(values: Iterable<unknown>, depth: number): void {
    const { writer } = this;
    let count = 0;
    writer.punctuation('[');
    for (const value of values) {
      if (count++ > 0) writer.punctuation(',');
      this.value(value, depth);
    }
    writer.punctuation(']');
  }

  private object(value: object, depth: number): void {
    if (depth > MAX_DEPTH) {
      const reason = `The body is nested more than ${MAX_DEPTH} levels deep.`;
      throw new IdempotencyException('idempotency_body_too_deep', reason);
    }
    if (Array.isArray(value)) {
      this.list(value, depth);
    } else if (ArrayBuffer.isView(value)) {
      this.writer.literal(`bytes(${hash('sha256', value as Uint8Array)})`);
    } else if (typeof (value as { toJSON?: unknown }).toJSON === 'function') {
      this.value((value as { toJSON(): unknown }).toJSON(), depth);
    } else if (Symbol.iterator in value) {
      this.writer.literal('each');
      this.list(value as Iterable<unknown>, depth);
    } else if (Symbol.asyncIterator in value || Symbol.toStringTag in value) {
      // Other such objects keep their content where it cannot be listed, so any two would look alike.
      if (types.isAnyArrayBuffer(value)) this.object(Buffer.from(value), depth);
      else throw unreadable('a stream, a promise or another opaque object');
    } else {
      this.members(value as Record<string, unknown>, depth);
    }
  }

  private members(object: Record<string, unknown>, depth: number): void {
    const { writer } = this;
    let count = 0;
    writer.punctuation('{');
    for (const name of this.shapeOf(Object.keys(object), depth).sorted) {
      const member = object[name];
      if (member === undefined) continue;
      if (count++ > 0) writer.punctuation(',');
      writer.string(name);
      writer.punctuation(':');
      this.value(member, depth);
    }
    writer.punctuation('}');
  }

  private shapeOf(names: string[], depth: number): Shape {
    const latest = this.shapes.at(depth);
    if (latest?.names.length === names.length && names.every((n, i) => n === latest.names[i])) {
      return latest;
    }
    return (this.shapes[depth] = { names, sorted: names.toSorted() });
  }
}

function literalOf(value: unknown): string {
  if (typeof value === 'function' || typeof value === 'symbol')
    throw unreadable(`a ${typeof value}`);
  return typeof value === 'bigint' ? `${value}n` : String(value);
}

export function unreadable(what: string): IdempotencyException {
  const reason = `The request holds ${what}, which cannot be compared with a retry.`;
  return new IdempotencyException('idempotency_body_unreadable', reason);
}
