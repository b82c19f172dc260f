import { createHash, type Hash, hash } from 'node:crypto';
import { types } from 'node:util';
import { IdempotencyException } from './exception.js';

const MAX_DEPTH = 100;

/** The text is hashed in pieces of about this length, so a large body needs no more memory. */
const PIECE_LENGTH = 16_384;

/** A quote, a backslash, a control character, or what may be a lone surrogate. */
const MAY_NEED_ESCAPE = /[^ !#-[\]-\ud7ff]/;

/** An object's member names as they are listed, and sorted, each with the text that leads it. */
interface Shape {
  names: string[];
  sorted: { name: string; label: string }[];
}

/**
 * Hashes a list of values. Part of the stored format: the text is JSON with sorted members, plus
 * tagged forms for what JSON would blur (bytes, `undefined`, `Infinity`, bigints, maps and sets).
 */
export function fingerprintOf(...values: unknown[]): Buffer {
  return new CanonicalHash().of(values);
}

class CanonicalHash {
  private text = '';
  private pieces?: Hash;
  /** The latest at each depth. The rows of a list are alike, and sorting is most of their cost. */
  private readonly shapes: Shape[] = [];

  of(values: unknown[]): Buffer {
    this.list(values, 0);
    // By way of text, the bytes come from Node's pool, which is cheaper than a buffer of their own.
    const hex = this.pieces?.update(this.text).digest('hex') ?? hash('sha256', this.text);
    return Buffer.from(hex, 'hex');
  }

  private value(value: unknown, depth: number): void {
    if (typeof value === 'object' && value !== null) this.object(value, depth + 1);
    else this.text += primitiveText(value);
    if (this.text.length < PIECE_LENGTH) return;
    (this.pieces ??= createHash('sha256')).update(this.text);
    this.text = '';
  }

  private list(values: Iterable<unknown>, depth: number): void {
    let lead = '[';
    for (const value of values) {
      this.text += lead;
      this.value(value, depth);
      lead = ',';
    }
    this.text += lead === ',' ? ']' : '[]';
  }

  private object(value: object, depth: number): void {
    if (depth > MAX_DEPTH) {
      const reason = `The body is nested more than ${MAX_DEPTH} levels deep.`;
      throw new IdempotencyException('idempotency_body_too_deep', reason);
    }
    if (Array.isArray(value)) {
      this.list(value, depth);
    } else if (ArrayBuffer.isView(value)) {
      this.text += `bytes(${hash('sha256', value as Uint8Array)})`;
    } else if (typeof (value as { toJSON?: unknown }).toJSON === 'function') {
      this.value((value as { toJSON(): unknown }).toJSON(), depth);
    } else if (Symbol.iterator in value) {
      this.text += 'each';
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
    let lead = '{';
    for (const { name, label } of this.shapeOf(Object.keys(object), depth).sorted) {
      const member = object[name];
      if (member === undefined) continue;
      this.text += lead + label;
      this.value(member, depth);
      lead = ',';
    }
    this.text += lead === ',' ? '}' : '{}';
  }

  private shapeOf(names: string[], depth: number): Shape {
    const latest = this.shapes.at(depth);
    if (latest?.names.length === names.length && names.every((n, i) => n === latest.names[i])) {
      return latest;
    }
    const sorted = names.toSorted().map((name) => ({ name, label: `${primitiveText(name)}:` }));
    return (this.shapes[depth] = { names, sorted });
  }
}

function primitiveText(value: unknown): string {
  switch (typeof value) {
    case 'string':
      return MAY_NEED_ESCAPE.test(value) ? JSON.stringify(value) : `"${value}"`;
    case 'bigint':
      return `${value}n`;
    case 'function':
    case 'symbol':
      throw unreadable(`a ${typeof value}`);
    default:
      return String(value);
  }
}

export function unreadable(what: string): IdempotencyException {
  const reason = `The request holds ${what}, which cannot be compared with a retry.`;
  return new IdempotencyException('idempotency_body_unreadable', reason);
}
