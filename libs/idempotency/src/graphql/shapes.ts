import type { GraphQLNamedType, GraphQLScalarType, GraphQLType, GraphQLUnionType } from 'graphql';

/** The prototypes between an object and `Object.prototype`, of whichever realm. */
export function classPrototypes(value: object): object[] {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype && Object.getPrototypeOf(prototype)
    ? [prototype, ...classPrototypes(prototype)]
    : [];
}

export function hasMethods(prototype: object): boolean {
  return Reflect.ownKeys(prototype).some((name) => name !== 'constructor');
}

/** Only a constructor can give these to an object, and only the source shows them, compiled or not. */
export function hasPrivateMembers({ constructor }: object): boolean {
  return /this\.#|classPrivateField/.test(String(constructor));
}

// Types are told apart by shape, so that this file loads in an app without `graphql`.

export function isScalar(type?: GraphQLNamedType): type is GraphQLScalarType {
  return !!type && 'parseValue' in type;
}

/** Its `resolveType` may ask for the class. */
export function isAbstract(type?: GraphQLNamedType): type is GraphQLUnionType {
  return !!type && 'resolveType' in type;
}

export function namedType(type: GraphQLType): GraphQLNamedType {
  return 'ofType' in type ? namedType(type.ofType) : type;
}
