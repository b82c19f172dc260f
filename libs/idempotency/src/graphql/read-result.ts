import type { GraphQLScalarType, GraphQLSchema } from 'graphql';
import { IdempotencyException } from '../core/exception.js';
import type { KnownClasses } from './known-classes.js';
import type { Node, Slot, StoredResult } from './result-format.js';

/** Rebuilds a result. No constructor or setter runs, since they ran when it was first made. */
export function readResult(
  { value, nodes }: StoredResult,
  schema: GraphQLSchema,
  classes: KnownClasses,
): unknown {
  const values = nodes.map((node) => create(node, schema, classes));
  const read = (slot: Slot): unknown => (Array.isArray(slot) ? values[slot[0]] : slot);
  nodes.forEach((node, i) => fill(values[i], node, read, schema));
  return read(value);
}

function create(node: Node, schema: GraphQLSchema, classes: KnownClasses): unknown {
  switch (node[0]) {
    case 'undefined':
      return undefined;
    case 'number':
      return Number(node[1]);
    case 'bigint':
      return BigInt(node[1]);
    case 'date':
      return new Date(Number(node[1]));
    case 'bytes':
      return Buffer.from(node[1], 'base64');
    case 'list':
      return [];
    case 'set':
      return new Set();
    case 'map':
      return new Map();
    case 'object':
      return node[2] ? Object.create(classes.prototypeOf(node[2]) ?? lacks(node[2])) : {};
    case 'scalar': {
      const scalar = schema.getType(node[2]) as GraphQLScalarType | undefined;
      return (scalar ?? lacks(node[2])).parseValue(JSON.parse(node[1]));
    }
  }
}

function fill(
  target: unknown,
  node: Node,
  read: (slot: Slot) => unknown,
  schema: GraphQLSchema,
): void {
  switch (node[0]) {
    case 'list':
      return node[1].forEach((item) => (target as unknown[]).push(read(item)));
    case 'set':
      return node[1].forEach((item) => (target as Set<unknown>).add(read(item)));
    case 'map':
      return node[1].forEach(([k, v]) => (target as Map<unknown, unknown>).set(read(k), read(v)));
    case 'object':
      for (const [name, slot] of node[1]) {
        Object.defineProperty(
          target,
          name,
          slot === undefined ? excluded(name, schema) : plain(read(slot)),
        );
      }
  }
}

function plain(value: unknown): PropertyDescriptor {
  return { value, enumerable: true, writable: true, configurable: true };
}

/** Not just absent: a field resolver that looks a row up by `undefined` may find any row. */
function excluded(name: string, schema: GraphQLSchema): PropertyDescriptor {
  const get = (): Error => {
    const error = new Error(`"${name}" is marked @Exclude(), so @Idempotent() does not return it.`);
    const types = Object.values(schema.getTypeMap());
    // Mercurius's compiler reads a field with no `catch`, but reports an error that it finds there.
    if (types.some((type) => 'getInterfaces' in type && name in type.getFields())) return error;
    throw error;
  };
  return { get, configurable: true };
}

/** During a deploy, another instance may have it. */
function lacks(name: string): never {
  const reason = `The stored result holds a ${name}, which this instance does not have.`;
  throw new IdempotencyException('idempotency_unavailable', reason);
}
