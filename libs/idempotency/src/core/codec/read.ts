import type { Graph, Member, Node, Slot } from './format.js';
import { type KnownClasses, lacks } from './known-classes.js';
import { classPrototypes, getterOf } from './prototypes.js';

/** What a schema adds to reading. */
export interface Reviver {
  scalar(json: string, typeName: string): unknown;
  /** Whether reading this hidden property returns its error, in place of throwing it. */
  returnsError(name: string): boolean;
}

/** Rebuilds a value. No constructor or setter runs, since they ran when it was first made. */
export function readGraph(
  { value, nodes }: Graph,
  classes: KnownClasses,
  reviver?: Reviver,
): unknown {
  const values = nodes.map(create);
  nodes.forEach((node, i) => fill(values[i], node));
  return read(value);

  function read(slot: Slot): unknown {
    if (!Array.isArray(slot)) return slot;
    const node = nodes[slot[0]];
    // Mercurius's compiler awaits no property, so a mutation gets the value.
    return reviver && node[0] === 'promise' ? read(node[1]) : values[slot[0]];
  }

  function create(node: Node): unknown {
    switch (node[0]) {
      case 'undefined':
      case 'getter':
        return undefined;
      case 'number':
        return Number(node[1]);
      case 'bigint':
        return BigInt(node[1]);
      case 'date':
        return new Date(Number(node[1]));
      case 'bytes':
        return Buffer.from(node[1], 'base64');
      case 'uint8array':
        return new Uint8Array(Buffer.from(node[1], 'base64'));
      case 'promise':
        return Promise.resolve(node[1]).then(read);
      case 'list':
        return [];
      case 'set':
        return new Set();
      case 'map':
        return new Map();
      case 'object':
        return node[2] ? Object.create(classes.named(node[2]).type.prototype as object) : {};
      case 'scalar':
        return reviver ? reviver.scalar(node[1], node[2]) : lacks(node[2]);
      default:
        return lacks(node[0]);
    }
  }

  function fill(target: unknown, node: Node): void {
    switch (node[0]) {
      case 'list':
        return node[1].forEach((item) => (target as unknown[]).push(read(item)));
      case 'set':
        return node[1].forEach((item) => (target as Set<unknown>).add(read(item)));
      case 'map':
        return node[1].forEach(([k, v]) => (target as Map<unknown, unknown>).set(read(k), read(v)));
      case 'object':
        return node[1].forEach((member) => define(target as object, member));
    }
  }

  function define(target: object, [name, slot]: Member): void {
    if (slot === undefined) return hide(target, name, reviver);
    if (!Array.isArray(slot) || nodes[slot[0]][0] !== 'getter')
      return put(target, name, read(slot));
    const get = classPrototypes(target)
      .map((prototype) => getterOf(prototype, name))
      .find(Boolean);
    Object.defineProperty(target, name, { get, enumerable: true, configurable: true });
  }
}

/** Assigning is faster than defining, but could meet a setter, such as that of `__proto__`. */
function put(target: object, name: string, value: unknown): void {
  if (!(name in target)) return void ((target as Record<string, unknown>)[name] = value);
  const descriptor = { value, enumerable: true, writable: true, configurable: true };
  Object.defineProperty(target, name, descriptor);
}

/** Not just absent: code that looks a row up by `undefined` may find any row. */
function hide(target: object, name: string, reviver?: Reviver): void {
  const get = (): Error => {
    const error = new Error(
      `"${name}" is marked @Exclude() or is not enumerable, so it was not stored for a retry. ` +
        'Read it from its source, or return it beside its object.',
    );
    if (reviver?.returnsError(name)) return error;
    throw error;
  };
  const set = (value: unknown): void => put(target, name, value);
  Object.defineProperty(target, name, { get, set, configurable: true });
}
